"""The `ltune` command. Results go to standard output; progress and warnings go to standard error."""
