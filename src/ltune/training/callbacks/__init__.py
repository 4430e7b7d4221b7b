"""What `fit` adds to Lightning's loop."""
