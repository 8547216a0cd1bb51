"""What the tests share: devices, a float64 reference, and small models."""

import contextlib
import gc
import io
import os
import pathlib
import subprocess
import sys
import tempfile
import threading
import time
import warnings
import zipfile
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl.testing import parameterized
from flax import nnx

import optax_ema_ext as oe
from optax_ema_ext import _cli
from optax_ema_ext._io.engine import _executor
from tests import stored

DEVICES = 4
DATA = pathlib.Path(__file__).parent / "data"
jax.config.update("jax_num_cpu_devices", DEVICES)
# Most of the tests' time is XLA compiling tiny programs. That is much quicker without
# LLVM's optimizations, and with XLA's older code generator. Later releases of jax have
# only the new one, so CI covers both.
_QUICK = "jax_disable_most_optimizations"
jax.config.update(_QUICK, True)
if jax.__version_info__ < (0, 11):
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
        path = self.folder() / "checkpoint"
        with ocp.StandardCheckpointer() as checkpointer:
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


class FolderTestCase(TestCase):
    """Runs in an empty folder, and calls the command."""

    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.folder()))

    def succeeds(self, *words, warning=r"\A\Z"):
        status, out, err = command(*words)
        self.assertEqual(status, 0, err)
        self.assertRegex(err, warning)
        return out

    def average(self, *words, warning=r"\A\Z"):
        self.succeeds("average", *words, "--output=out", warning=warning)
        return stored.read("out")

    def assert_fails(self, message, *words, subcommand="average"):
        """It says why in one line, and every file and folder is as it was."""
        here = pathlib.Path()
        before = files(here), sorted(here.rglob("*"))
        status, out, err = command(subcommand, "--output=new/out", *words)
        self.assertEqual((bool(status), out), (True, ""), err)
        self.assertRegex(err, rf"\Aoptax-ema: .*{message}.*\n\Z")
        self.assertEqual((files(here), sorted(here.rglob("*"))), before)


@contextlib.contextmanager
def reads():
    """Gives a list that gets the array and the box of each part that is read."""
    found, real = [], _executor._Pass._read

    def read(run, task, readers, box, indices):
        found.extend((task.arrays[n], box) for n in indices)
        return real(run, task, readers, box, indices)

    with mock.patch.object(_executor._Pass, "_read", read):
        yield found


@contextlib.contextmanager
def switching_threads():
    """Makes other threads give way to each other often, so that rare races show.

    They do so after each read from a zip file, and in the garbage collector, which
    Python 3.11 runs even in the middle of functions that are written in C.
    """
    main, thresholds = threading.get_ident(), gc.get_threshold()
    real = zipfile._SharedFile.read

    def give_way(*_):
        if threading.get_ident() != main:
            time.sleep(1e-4)

    def read(*arguments):
        data = real(*arguments)
        give_way()
        return data

    gc.set_threshold(5, 10**6, 10**6)
    gc.callbacks.append(give_way)
    try:
        with mock.patch.object(zipfile._SharedFile, "read", read):
            yield
    finally:
        gc.callbacks.remove(give_way)
        gc.set_threshold(*thresholds)


def after_summing(action):
    """Calls `action` in an export, once the sum is done and before it is published."""
    real = _executor.execute

    def execute(*arguments, **options):
        patch.stop()
        found = real(*arguments, **options)
        action()
        return found

    patch = mock.patch.object(_executor, "execute", execute)
    patch.start()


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


@contextlib.contextmanager
def started(*words):
    """`optax-ema` in a process of its own, which is killed if it outlives the block."""
    command = [sys.executable, "-m", "optax_ema_ext", *map(str, words)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment(), text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def command(*words):
    """The exit status, standard output and standard error of `optax-ema`."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["optax-ema", *map(str, words)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            _cli.run()
        except SystemExit as end:
            return end.code, out.getvalue(), err.getvalue()


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def can_offload():
    space = jax.device_put(jnp.ones(1), jax.memory.Space.Host)
    return space.sharding.memory_kind == "pinned_host"


class MLP(nnx.Module):
    def __init__(self, seed=0, dtype=jnp.float32):
        rngs = nnx.Rngs(seed)
        self.linear1 = nnx.Linear(3, 4, param_dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.bn = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.linear2 = nnx.Linear(4, 2, param_dtype=dtype, rngs=rngs)

    def __call__(self, x):
        return self.linear2(self.bn(self.dropout(jnp.tanh(self.linear1(x)))))


class Tied(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Linear(3, 3, rngs=rngs)
        self.head = nnx.Linear(3, 3, rngs=rngs)
        self.head.kernel = self.embed.kernel

    def __call__(self, x):
        return self.head(self.embed(x))


BATCH = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


@nnx.jit
def nnx_step(model, optimizer):
    def loss(model):
        return jnp.mean((model(BATCH) - BATCH[:, :1]) ** 2)

    optimizer.update(
        model, nnx.grad(loss, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    )


def arrays(model, wrt=nnx.Param):
    """A NumPy copy of a model's Variables, by path."""
    flat = nnx.to_flat_state(nnx.state(model, wrt))
    return {"/".join(map(str, path)): np.array(v[...]) for path, v in flat}
