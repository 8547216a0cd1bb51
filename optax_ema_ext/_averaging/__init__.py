"""The one averaging transformation. It knows nothing of Flax."""
