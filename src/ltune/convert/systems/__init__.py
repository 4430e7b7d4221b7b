"""A file for each trainer: its names, its defaults, and how its recipes are read."""
