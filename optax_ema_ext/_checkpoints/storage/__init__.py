"""Files, buckets, threads and processes. Nothing here knows of checkpoints."""
