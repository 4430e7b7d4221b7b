"""What surrounds training: the run folder, checkpoints, signals, logs and ranks."""
