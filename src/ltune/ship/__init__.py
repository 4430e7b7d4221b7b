"""From a run folder to answers, scores and files that others can load."""
