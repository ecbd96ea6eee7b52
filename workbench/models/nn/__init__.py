"""Layers, distributions, heads, encoders and decoders. They take plain widths, and know no model."""
