"""OpenAI's protocol, for runs. Text is handled on the event loop, and tokens on the worker's thread."""
