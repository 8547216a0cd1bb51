"""A random walk, its snapshots, and the averages that were kept along it."""

import functools
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import optax_ema_ext as oe
from tests import common

TIMES = (90, 170, 256, 301, 390, 450, 490, 515)  # Uneven, and off `every`'s beat.
WALK = np.float32(1 + np.random.default_rng(0).normal(0, 0.01, (516, 400)).cumsum(0))
COOLDOWN = np.linspace(0, 1, 515) ** 3


@functools.cache
def recorded(every=1, dtype=None, times=TIMES):
    """The snapshots of a tracker that followed WALK, and their folder."""
    folder, tx = tempfile.TemporaryDirectory(), oe.posthoc.track(every=every)
    state, update = tx.init({"w": WALK[0]}), jax.jit(tx.update, donate_argnums=1)
    with oe.posthoc.SnapshotWriter(folder.name, dtype) as writer:
        for n in range(1, times[-1] + 1):
            state = update(None, state, {"w": WALK[n]})[1]
            if n in times:
                writer.save(state, {"w": WALK[n]})
    return oe.posthoc.load(folder.name), folder


def online(tx, step=TIMES[-1]):
    return np.asarray(common.follow(tx, jnp.asarray(WALK))[step - 1], np.float64)


def relative_error(found, exact, step=TIMES[-1]):
    return np.linalg.norm(found["w"] - exact) / np.linalg.norm(WALK[step] - exact)
