"""`ltune merge`: several runs' adapters, joined into a new run."""
