"""Answers that the model in training samples: their prompts, their tools and their rewards."""
