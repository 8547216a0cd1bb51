"""The formats in which one file is a checkpoint."""
