"""The follower, which joins a run's history to the search.

`_loop` takes in steps, and `_scoring` searches beside that. `_keeping` keeps the best
model, and `_tensorboard` shows the scores.
"""
