"""A small run in the working folder, and checks of its history."""

import os
import pathlib
import tempfile
import time

import jax.numpy as jnp
import numpy as np

import optax_ema_ext as oe
from optax_ema_ext._checkpoints.history import _manifest, _updating
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.storage import _storage
from tests import stored

P = pathlib.Path
FLAGS = "run", "--history=history"


def weights(step, branch=0):
    noise = np.random.default_rng([step, branch]).normal(0, 0.1, 24)
    return (np.arange(1, 25) + noise).astype(jnp.bfloat16)


def save(step, value=None, keep=3):
    """Saves as a trainer that keeps few checkpoints does."""
    w = weights(step) if value is None else np.full(24, value, jnp.bfloat16)
    stored.live_step(P("run"), step, {"w": w})
    for path in sorted(P("run").iterdir(), key=lambda x: int(x.stem))[:-keep]:
        path.unlink()


def update(**options):
    return oe.posthoc.update_history("run", "history", **options)


def new_writer(run="run", history="history"):
    """What a follower holds while it runs. It keeps three means."""
    return _updating.Writer(run, history, 3, Options())


def touch(folder):
    """Gives everything in a folder a later modification time."""
    for path in P(folder).rglob("*"):
        os.utime(path, (time.time() + 5,) * 2)


def grow(*steps, **options):
    for step in steps:
        save(step)
        assert update(**options) == [step]


def windows(run):
    return run._points[-1].windows(run._points)


def assert_true_means(values, run="run", history="history", name="w"):
    """Every window is the float64 mean of `values`, by step, to float32 rounding."""
    run = oe.posthoc.load(run, history=history)
    for k in windows(run):
        with tempfile.TemporaryDirectory() as folder:
            run.export(
                run.fit(last=k, step=run.steps[-1]), f"{folder}/x.npz", dtype="float32"
            )
            found = stored.read(f"{folder}/x.npz")[name]
        expected = np.mean([values(step) for step in run.steps[-k:]], 0, float)
        np.testing.assert_allclose(found, expected, rtol=4 * 2**-24)
    return run


def means():
    return sorted(x.name for x in P("history").glob("mean_*"))


def manifest():
    return _manifest.read(_storage.locate("history"))
