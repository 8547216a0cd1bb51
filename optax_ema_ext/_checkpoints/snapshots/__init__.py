"""The snapshot folder: its names and records, what is saved, and what is kept."""
