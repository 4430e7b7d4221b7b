"""From a stored run to its network, its tokenizer and its data."""
