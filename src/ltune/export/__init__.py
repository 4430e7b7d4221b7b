"""The files that leave a run: adapters, merged models and GGUF, on disk or on the Hub."""
