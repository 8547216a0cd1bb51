"""Replaces one expression of an installed program, and compares the results."""

import ast
import contextlib
import inspect
import sys
import textwrap
from unittest import mock

import jax
import numpy as np

import optax_ema_ext as oe

# Each update may round differently, and training then amplifies that a little.
ROUNDING = 1e-5


@contextlib.contextmanager
def replaced(owner, function, variable, expression):
    """For a block, the function assigns this expression to the variable."""
    original = getattr(owner, function)
    tree = ast.parse(textwrap.dedent(inspect.getsource(original)))
    (assignment,) = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == variable
    )
    assignment.value = ast.parse(expression, mode="eval").body
    names = vars(sys.modules[original.__module__]) | {"oe": oe}
    exec(compile(ast.fix_missing_locations(tree), "<changed>", "exec"), names)
    with mock.patch.object(owner, function, names[function]):
        yield


def distance(found, expected):
    """norm(found - expected) / norm(expected), over whole trees."""
    vectors = [
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)], dtype=float)
        for tree in (found, expected)
    ]
    return np.linalg.norm(vectors[0] - vectors[1]) / np.linalg.norm(vectors[1])


def assert_same(what, found, expected):
    gap = distance(found, expected)
    print(f"{what}: {gap:.1e} from the unchanged program's")
    assert gap < ROUNDING


def assert_noticed(found, expected):
    """Shows that the comparison is sharp enough to mean something."""
    gap = distance(found, expected)
    print(f"With a wrong decay: {gap:.1e}")
    assert gap > 10 * ROUNDING
