"""Training: the passes of `Float8Linear`, its fused and distributed forms, and the conversion."""
