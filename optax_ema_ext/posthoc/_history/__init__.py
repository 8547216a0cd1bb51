"""A history: a few stored means that remember all of a run's checkpoints."""
