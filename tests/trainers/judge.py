"""The checks that every trainer goes through.

This runs in the trainer's environment, which need not have optax_ema_ext. The command
is a subprocess, and only the trainer's own calls read what it writes.
"""

import argparse
import fcntl
import hashlib
import importlib.metadata
import pathlib
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from typing import NamedTuple

import numpy as np

STEPS, EVERY, LAST = 12, 4, 3


class State(NamedTuple):
    """What a trainer restored. `step` counts the updates that are done."""

    step: int
    weights: dict[str, np.ndarray]
    optimizer: dict[str, np.ndarray]


class Program:
    """One trainer. A `home` is the folder that its user gives it."""

    packages = ()  # Their versions are printed.
    checkpoints = "."  # The run, within a home.
    prefix = ""  # What a checkpoint's name has before its number.
    refusal = None  # Its error, if it cannot resume without the optimizer's state.

    def train(self, home, steps, every):
        """Trains until `steps` updates are done, from a checkpoint if there is one."""
        raise NotImplementedError

    def restore(self, home) -> State:
        """The newest checkpoint, as the trainer loads it to resume."""
        raise NotImplementedError

    def serve(self, home, number) -> dict[str, np.ndarray]:
        """One checkpoint's weights, as they are loaded for inference."""
        raise NotImplementedError


def arrays(tree):
    """A JAX tree's leaves by name. Orbax can leave a missing one abstract."""
    import jax

    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        name = jax.tree_util.keystr(path)
        assert isinstance(leaf, jax.Array | np.ndarray), f"{name} is {leaf!r}"
        found[name] = np.array(leaf)
    return found


def numbers(program, home):
    names = (x.name for x in (home / program.checkpoints).iterdir())
    ends = (name.removeprefix(program.prefix) for name in names)
    return sorted(int(x) for x in ends if x.isdigit())


def digests(folder):
    files = (x for x in folder.rglob("*") if x.is_file())
    return {x: hashlib.sha256(x.read_bytes()).digest() for x in files}


def distance(a, b):
    return np.sqrt(sum(np.sum((a[k] - b[k]) ** 2, dtype=np.float64) for k in a))


def assert_equal(actual, expected, ulps=0):
    assert expected and actual.keys() == expected.keys(), (actual.keys(), expected)
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype, name
        rtol = ulps * np.finfo(np.float32).eps
        np.testing.assert_allclose(actual[name], value, rtol=rtol, err_msg=name)


def check(program, command, folder):
    """Yields a line for each check that passes."""
    run, full, slim = folder / "run", folder / "full", folder / "slim"
    program.train(run, STEPS, EVERY)
    used = numbers(program, run)[-LAST:]
    assert len(used) == LAST, used
    inputs, last = [program.serve(run, n) for n in used], program.restore(run)
    assert last.step >= STEPS and any(x.any() for x in last.optimizer.values())
    mean = {
        name: np.mean([x[name] for x in inputs], 0, np.float64).astype(value.dtype)
        for name, value in inputs[-1].items()
    }
    assert_equal(last.weights, inputs[-1])
    assert not [k for k in mean if np.allclose(mean[k], last.weights[k])]
    yield f"trains: the mean of {used} differs from the last in all {len(mean)} arrays"

    before = digests(run)
    for home, flags in (full, []), (slim, ["--nooptimizer"]):
        source, output = run / program.checkpoints, home / program.checkpoints
        flags = [f"--last={LAST}", f"--output={output}", "--drop_in", *flags]
        subprocess.run([command, "average", source, *flags], check=True)
        assert numbers(program, home) == used[-1:]
    assert digests(run) == before
    shutil.rmtree(run)  # An output must not depend on its inputs.

    for home in full, slim:
        assert_equal(program.serve(home, used[-1]), mean, ulps=1)
    yield "loads the mean for inference, with and without --nooptimizer"

    state = program.restore(full)
    assert state.step == last.step
    assert_equal(state.weights, mean, ulps=1)
    assert_equal(state.optimizer, last.optimizer)
    yield f"restores the mean, step {state.step} and the last optimizer's state"

    # The runs are seeded, so one that began again would end one update from `last`.
    program.train(full, STEPS + 1, 1)
    after = program.restore(full)
    near, far = distance(after.weights, mean), distance(after.weights, last.weights)
    assert after.step == last.step + 1, after.step
    assert numbers(program, full)[-2:] == [used[-1], used[-1] + 1]
    assert 0 < near < far / 2, (near, far)
    yield f"resumes: one update, {near:.3f} from the mean and {far:.3f} from the last"

    try:
        program.train(slim, STEPS + 1, 1)
    except Exception as error:
        if program.refusal is None or program.refusal not in str(error):
            raise
        assert numbers(program, slim) == used[-1:]
        yield f"refuses to resume from --nooptimizer: {program.refusal}"
    else:
        fresh = program.restore(slim)
        assert fresh.step == after.step, (fresh.step, numbers(program, slim))
        assert program.refusal is None
        assert distance(fresh.optimizer, after.optimizer) > 0
        yield "resumes from --nooptimizer too, with a new optimizer's state"


def main(*programs, check=check):
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("command", type=pathlib.Path, help="The path of optax-ema.")
    command = parser.parse_args().command.absolute()
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))]:
        sys.exit("Run this under `unshare -rn`, so that the trainer stays offline.")
    with socket.socket() as handle:  # `ip link set lo up`
        fcntl.ioctl(handle, 0x8914, struct.pack("16sH22x", b"lo", 0x49))

    lines = []
    try:
        for program in programs:
            versions = (
                f"{x} {importlib.metadata.version(x)}" for x in program.packages
            )
            lines.append(f"{type(program).__name__} ({', '.join(versions)})")
            with tempfile.TemporaryDirectory() as folder:
                for line in check(program, command, pathlib.Path(folder)):
                    lines.append(f"  ok: {line}")
    finally:  # At the end, where the trainer's log does not bury it.
        print("", *lines, sep="\n", flush=True)
