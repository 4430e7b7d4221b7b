"""From a row to a record: which columns and keys mean what."""
