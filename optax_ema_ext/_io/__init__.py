"""Checkpoint files. Data flows one way: path, checkpoint, plan, sink.

`formats` describes checkpoints and writes them, and `engine` computes sums. Neither
imports the other; they share the types in `_checkpoint.py`.
"""
