"""Rows that hold a query and its passages, and how a text becomes the tokens of an embedding."""
