"""Trains the models of tasks.py, and keeps each run's checkpoints under out/runs.

A run that is already there is not trained again, so benchmarks can share it.
"""

import functools
import os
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
SHORT_COOLDOWNS = 100, 300  # Steps. They end where the run does.
KEPT = 3  # The checkpoints that a trainer keeps when it has a follower.
RUNS = pathlib.Path(__file__).resolve().parent.parent / "out/runs"


@functools.cache
def task(name):
    return getattr(tasks, name)()


def _schedule(shape, peak):
    if shape.startswith("cosine"):
        end = {"cosine": 0, "cosine10": peak / 10}[shape]
        return optax.warmup_cosine_decay_schedule(0, peak, WARM_UP, STEPS, end)
    rest = optax.linear_schedule(peak, peak * (shape == "constant"), STEPS - WARM_UP)
    warm_up = optax.linear_schedule(0, peak, WARM_UP)
    return optax.join_schedules([warm_up, rest], [WARM_UP])


def _branch(end):
    """The step at which the long cooldown to `end` leaves the constant run."""
    return end - round(COOLDOWN_SHARE * end)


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
    forks = {*map(_branch, COOLDOWN_ENDS), *(STEPS - n for n in SHORT_COOLDOWNS)}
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
            if shape == "constant" and step in forks:
                branches.save(step, args=ocp.args.StandardSave(carry))


def run(name, shape, peak, seed):
    """The folder of a run. `plain` has its checkpoints, and `tracked` its snapshots."""
    folder = RUNS / f"{name}-{shape}-{peak:g}-{seed}"
    if not (folder / "done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        _train(folder, name, shape, peak, seed)
        (folder / "done").touch()
    return folder


def cooled(name, peak, seed, end, *, length=None, rate=None, average=None):
    """A checkpoint that left the constant run for a linear decay to zero at `end`.

    The decay starts at `rate`, or else at the peak. `average` is a function that gives
    the weights to start from. The optimizer's state stays, as in a drop-in output.
    """
    folder, rate = run(name, "constant", peak, seed), rate or peak
    start = end - length if length else _branch(end)
    kind = "average" if average else "live"
    path = folder / f"cooled/{kind}-{rate:g}-{start}-{end}.safetensors"
    if not path.exists():
        schedule = optax.linear_schedule(rate, 0, end - start, start)
        carry, update = _trainer(name, seed, schedule)
        with ocp.CheckpointManager(folder / "branches") as branches:
            carry = branches.restore(start, args=ocp.args.StandardRestore(carry))
        if average:
            carry = carry[0], average()
        for step in range(start + 1, end + 1):
            carry = update(*carry, step)
        _save(carry[1], path)
    return path


def keep(source, run, step):
    """Copies a checkpoint into the run as this step, and deletes the oldest."""
    run.mkdir(exist_ok=True)
    target = run / f"{step}{source.suffix}"
    if source.is_dir():  # The files get new times, as those of a new save do.
        shutil.copytree(source, target, copy_function=shutil.copy)
    else:
        shutil.copy(source, target)
    for old in sorted(run.iterdir(), key=lambda x: int(x.stem))[:-KEPT]:
        (shutil.rmtree if old.is_dir() else os.remove)(old)


@functools.cache
def loss(name, split):
    """The loss of a model's weights on "validation" or "test", and such weights."""
    graph, like = nnx.split(task(name).build(nnx.Rngs(0)))
    data = getattr(task(name), split)
    compute = jax.jit(lambda x, data: nnx.merge(graph, x)(data, jax.random.key(99)))
    return lambda params: float(compute(params, data)), like
