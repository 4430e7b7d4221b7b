"""Whether this machine trains correctly, and how fast. It needs no network and no data."""
