"""What is minimized: the interface, its scores, and a file for each family of losses."""
