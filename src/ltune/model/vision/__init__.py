"""Images in a pass: their features, and their places among the tokens."""
