"""Rows that hold two answers, or one with a label."""
