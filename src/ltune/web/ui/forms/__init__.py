"""From what is typed on a page to a config or a command, and back."""
