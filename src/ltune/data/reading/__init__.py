"""From a source to rows: file formats, folders and the Hub."""
