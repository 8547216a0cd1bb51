"""Folders of models, on a disk or on the Hub."""
