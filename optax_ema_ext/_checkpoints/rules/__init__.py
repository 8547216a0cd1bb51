"""Finds checkpoints, says which leaves are weights, and checks that they agree."""
