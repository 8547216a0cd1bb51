"""Trains the models of tasks.py, and keeps each run's checkpoints under out/runs.

A run that is already there is not trained again, so benchmarks can share it.
"""

import functools
import pathlib
import shutil

import jax
import optax
import orbax.checkpoint as ocp
from flax import nnx
from safetensors import numpy as safetensors

import optax_ema_ext as oe
from benchmarks import tasks

STEPS, WARM_UP, CHECKPOINTS, SNAPSHOTS = 6400, 100, 64, 16
COOLDOWN_ENDS = (1600, 3200, 4800, 6400)
COOLDOWN_SHARE = 0.2  # The part of a run up to its end that a cooldown repeats.
RUNS = pathlib.Path(__file__).resolve().parent.parent / "out/runs"


@functools.cache
def task(name):
    return getattr(tasks, name)()


def _schedule(shape, peak):
    if shape == "cosine":
        return optax.warmup_cosine_decay_schedule(0, peak, WARM_UP, STEPS)
    rest = optax.linear_schedule(peak, peak * (shape == "constant"), STEPS - WARM_UP)
    warm_up = optax.linear_schedule(0, peak, WARM_UP)
    return optax.join_schedules([warm_up, rest], [WARM_UP])


def _cooldown(peak, end):
    length = round(COOLDOWN_SHARE * end)
    return end - length, optax.linear_schedule(peak, 0, length, end - length)


def _trainer(name, seed, schedule):
    """The starting state and weights, and a function that trains them on."""
    data = task(name)
    graph, params = nnx.split(data.build(nnx.Rngs(seed)))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    tx = optax.chain(adam, oe.posthoc.track())

    @jax.jit
    def update(state, params, n):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), n))
        grads = jax.grad(lambda x: nnx.merge(graph, x)(data.batch(keys[0]), keys[1]))
        updates, state = tx.update(grads(params), state, params)
        return state, optax.apply_updates(params, updates)

    return (tx.init(params), params), update


def _save(params, path):
    """Writes safetensors, which is far quicker than Orbax for tiny models."""
    flat = {".".join(map(str, k)): x[...] for k, x in nnx.to_flat_state(params)}
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.save_file(jax.device_get(flat), path)


def _train(folder, name, shape, peak, seed):
    carry, update = _trainer(name, seed, _schedule(shape, peak))
    with (
        oe.posthoc.SnapshotWriter(folder / "tracked") as writer,
        ocp.CheckpointManager(folder / "branches") as branches,
    ):
        for step in range(1, STEPS + 1):
            carry = update(*carry, step)
            if step % (STEPS // CHECKPOINTS) == 0:
                _save(carry[1], folder / f"plain/{step}.safetensors")
            if shape == "constant" and step % (STEPS // SNAPSHOTS) == 0:
                writer.save(*carry)
            if shape == "constant" and any(
                step == _cooldown(peak, end)[0] for end in COOLDOWN_ENDS
            ):
                branches.save(step, args=ocp.args.StandardSave(carry))


def run(name, shape, peak, seed):
    """The folder of a run. `plain` has its checkpoints, and `tracked` its snapshots."""
    folder = RUNS / f"{name}-{shape}-{peak:g}-{seed}"
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        _train(folder, name, shape, peak, seed)
        (folder / "done").touch()
    return folder


def cooled(name, peak, seed, end):
    """A checkpoint that left the constant run for a linear decay to zero at `end`."""
    folder = run(name, "constant", peak, seed)
    if not (path := folder / f"cooled-to-{end}.safetensors").exists():
        start, schedule = _cooldown(peak, end)
        carry, update = _trainer(name, seed, schedule)
        with ocp.CheckpointManager(folder / "branches") as branches:
            carry = branches.restore(start, args=ocp.args.StandardRestore(carry))
        for step in range(start + 1, end + 1):
            carry = update(*carry, step)
        _save(carry[1], path)
    return path


@functools.cache
def loss(name, split):
    """The loss of a model's weights on "validation" or "test", and such weights."""
    graph, like = nnx.split(task(name).build(nnx.Rngs(0)))
    data = getattr(task(name), split)
    compute = jax.jit(lambda x, data: nnx.merge(graph, x)(data, jax.random.key(99)))
    return lambda params: float(compute(params, data)), like
