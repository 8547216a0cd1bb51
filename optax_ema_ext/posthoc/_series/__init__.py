"""Opens a run: plain checkpoints, checkpoints with a tracker, or snapshots."""
