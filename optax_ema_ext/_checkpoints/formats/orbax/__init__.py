"""Orbax's checkpoints."""
