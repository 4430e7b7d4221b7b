"""Generation by continuous batching. `generate.generate` is the way in."""
