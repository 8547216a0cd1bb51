"""Checks of the labels on models from PyPI. `make published-models` runs them."""
