"""From files to steps: sources -> formats -> encode -> cache -> corpus or stream -> order."""
