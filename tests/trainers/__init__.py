"""Real training programs judge `--drop_in` outputs. Run them with `make trainers`."""
