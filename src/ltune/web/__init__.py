"""What ltune serves over HTTP: OpenAI's protocol, and pages for a browser."""
