"""Computes weighted sums of stored arrays, piece by piece. It knows no format."""
