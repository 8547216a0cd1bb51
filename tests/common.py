"""What the tests share: devices, and a float64 reference. It runs on every stack."""

import contextlib
import gc
import os
import pathlib
import subprocess
import sys
import tempfile
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized

import optax_ema_ext as oe
from tests import features

DEVICES = 4
DATA = pathlib.Path(__file__).parent / "data"
if hasattr(jax.config, "jax_num_cpu_devices"):
    jax.config.update("jax_num_cpu_devices", DEVICES)
else:
    chex.set_n_cpu_devices(DEVICES)
# Most of the tests' time is XLA compiling tiny programs. That is much quicker without
# LLVM's optimizations, and with XLA's older code generator. Later releases of jax have
# only the new one, so CI covers both.
_QUICK = "jax_disable_most_optimizations"
jax.config.update(_QUICK, True)
if (0, 6) <= jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
gc.freeze()  # So that Python's collector stops scanning what the imports made.


class TestCase(chex.TestCase):
    """Fails on any warning that this library issues or causes."""

    def setUp(self):
        super().setUp()
        self.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("error", module="optax_ema_ext")
        # Its own warnings are attributed to the caller, so go by their class.
        warnings.filterwarnings("error", category=UserWarning)
        warnings.filterwarnings("default", module="orbax|jax|flax")

    def folder(self):
        return pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def enable_x64(self):
        jax.config.update("jax_enable_x64", True)
        self.addCleanup(jax.config.update, "jax_enable_x64", False)

    def through_orbax(self, tree, target=None):
        features.require(features.ORBAX)
        path = self.folder() / "checkpoint"
        with features.ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
            checkpointer.wait_until_finished()
            return checkpointer.restore(path, target)


class OptimizedTestCase(TestCase):
    """Compiles as in production. That takes longer, and can change the last bits."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        jax.clear_caches()
        jax.config.update(_QUICK, False)
        cls.addClassCleanup(jax.config.update, _QUICK, True)


def reference(thetas, decay, *, debias=False, start_step=0, every=1, zero=False):
    """The average after each update, in float64. `thetas[0]` is the start.

    It keeps the weight of every step, so it shares no arithmetic with the kernel.
    """
    thetas = np.asarray(thetas)
    thetas = thetas.astype(np.complex128 if np.iscomplexobj(thetas) else np.float64)
    if zero:
        thetas[0] = 0
    first, pending = max(start_step, 1), 1.0
    weights, averages = np.eye(len(thetas))[0], []
    for n in range(1, len(thetas)):
        if n < first:
            weights = np.eye(len(thetas))[n]
        else:
            pending *= decay(n - first) if callable(decay) else decay
            if (n - first + 1) % every == 0:
                weights = weights * pending
                weights[n], pending = 1 - pending, 1.0
        shown = weights
        if debias and weights[first:].sum() > 0:
            shown = np.where(np.arange(len(thetas)) < first, 0, weights)
            shown /= shown.sum()
        averages.append(np.tensordot(shown, thetas, 1))
    return np.stack(averages)


def train(tx, params, grads, state=None, **extra):
    """Applies each of `grads` in turn. Returns the state and the weights."""
    state = tx.init(params) if state is None else state
    for grad in grads:
        updates, state = tx.update(grad, state, params, **extra)
        params = optax.apply_updates(params, updates)
    return state, params


def climb(tx, params, steps, state=None):
    """Trains on a gradient of -1: under sgd(1.0) each weight gains 1 a step."""
    grad = jax.tree.map(lambda p: -jnp.ones_like(p), params)
    return train(tx, params, [grad] * steps, state)


def half(**options):
    """Under `climb` from 0, this averager holds 0.5, 1.25, 2.125, 3.0625."""
    return oe.ema_params(0.5, debias=False, **options)


def with_sgd(*averagers):
    return optax.chain(optax.sgd(1.0), *averagers)


def follow(tx, values, state=None):
    """Averages `values[1:]` as they are. Returns the average after each."""

    def step(state, value):
        state = tx.update(None, state, value)[1]
        return state, oe.get_ema(state)

    state = tx.init(values[0]) if state is None else state
    return jax.lax.scan(step, state, values[1:])[1]


def assert_same_bits(a, b):
    def bits(x):
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            x = jax.random.key_data(x)
        return str(x.dtype), x.shape, np.asarray(x).tobytes()

    chex.assert_trees_all_equal_structs(a, b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert bits(x) == bits(y), (x, y)


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def full_like(tree, value):
    return jax.tree.map(lambda x: jnp.full_like(x, value), tree)


def mesh_of(shape, names, axis_type="Auto"):
    """A mesh of the first devices. Before Explicit axes, all were Auto."""
    if axis_type == "Auto":
        devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
        return jax.sharding.Mesh(devices, names)
    features.require(features.SET_MESH)
    return jax.make_mesh(shape, names, (jax.sharding.AxisType.Explicit,) * len(names))


def set_mesh(mesh):
    return jax.set_mesh(mesh) if features.has(features.SET_MESH) else mesh


@contextlib.contextmanager
def caught_warnings():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def named(**cases):
    """`named_parameters`, from keywords."""
    rows = [(k, *v) if type(v) is tuple else (k, v) for k, v in cases.items()]
    return parameterized.named_parameters(*rows)


def environment():
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def run(*command, **options):
    """Runs a command that can import whatever this process can."""
    return subprocess.run(
        command, env=environment(), capture_output=True, text=True, **options
    )
