"""Models for inference: the frozen layer, and the conversion to it."""
