"""Using a run's model: answers, scores and embeddings."""
