"""Files, buckets, threads and processes. It knows nothing of checkpoints."""
