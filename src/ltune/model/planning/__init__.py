"""What a run decides at its start: which speed-ups hold, and what fits in memory."""
