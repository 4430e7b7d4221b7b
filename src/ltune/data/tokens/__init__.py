"""From a record to tokens: the chat template, masking and truncation."""
