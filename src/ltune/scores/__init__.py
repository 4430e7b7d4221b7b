"""Scores of generated answers against their references."""
