"""A run's figures for people: tables, the model card and the report."""
