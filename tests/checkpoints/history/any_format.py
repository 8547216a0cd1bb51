"""A run in any format in the working folder, whose one weight equals its step."""

import pathlib

import numpy as np

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.storage import _storage
from tests import stored
from tests.checkpoints.history.runs import update

P = pathlib.Path
STEPS = [100, 200, 300, 400, 500, 600]


def write(kind, step, value=None):
    """Saves a step and returns its path. The weight is `value`, or else the step."""
    arrays = {"w": np.float32([step if value is None else value])}
    return stored.run(P.cwd() / "run", kind, {step: arrays})[0]


def remove(step):
    for path in P("run").glob(f"step-{step}*"):
        _storage.remove(_storage.locate(path))


def followed(kind):
    """Makes a history of `STEPS`. The run keeps step 100 and its last three steps."""
    for step in STEPS:
        write(kind, step)
    update(keep=3)
    for step in (200, 300):
        remove(step)


def mean(last, run="run", **options):
    """The mean weight of the last steps, from the run and its history."""
    loaded = oe.posthoc.load(run, history="history")
    return loaded.reconstruct(last=last, **options)["w"].item()
