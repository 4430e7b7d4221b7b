"""From a step to an update: batches -> network -> loss -> module."""
