"""Embedding texts, searching a corpus, and scoring what is found."""
