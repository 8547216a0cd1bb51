"""Real programs that keep their own average, with `update_ema` in its place."""
