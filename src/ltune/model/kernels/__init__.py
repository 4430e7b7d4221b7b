"""The speed-ups. Each computes what the plain path does."""
