"""The run folder: what it holds, opening it, and whether a config may resume it."""
