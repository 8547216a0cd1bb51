"""Checks of the averagers' arguments, and what a decay may be."""
