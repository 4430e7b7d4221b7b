"""Run folders record it, and caches are keyed on it."""

__version__ = "0.2.0"
