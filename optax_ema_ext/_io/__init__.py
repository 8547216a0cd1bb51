"""Stored weights: a source and a sink for each format, and one sum between them."""
