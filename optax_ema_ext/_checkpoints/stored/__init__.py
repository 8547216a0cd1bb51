"""The types that describe a checkpoint and an output, which all the rest shares."""
