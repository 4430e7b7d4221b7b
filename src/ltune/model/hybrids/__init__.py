"""Layers that carry a state along a sequence, such as convolutions and linear attention, on a flat row."""
