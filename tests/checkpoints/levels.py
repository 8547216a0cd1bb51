"""Checkpoints whose leaves all equal their step, so a value shows where it is from."""

import jax
import numpy as np

PARAMS = {"dense": {"kernel": np.ones((4, 4), "f"), "bias": np.ones(4, "f")}}


def filled(tree, value):
    """The same tree of NumPy arrays, with `value` in every place."""
    return jax.tree.map(
        lambda x: np.full(np.shape(x), value, np.asarray(x).dtype), tree
    )


def averaged(arrays):
    """The names of the arrays that hold 2, the mean of the steps 1, 2 and 3.

    Every other array must be a copy from step 3.
    """
    values = {name: np.unique(x).tolist() for name, x in arrays.items()}
    assert all(x in ([2], [3], [True]) for x in values.values()), values
    return {name for name, x in values.items() if x == [2]}
