"""Continuous batching. What a row needs of the model is a program, and the engine runs many at once."""
