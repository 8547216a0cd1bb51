"""The transformation behind every averager. It has no Flax-specific code."""
