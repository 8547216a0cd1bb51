"""Parameter trees of any library, as arrays by path."""
