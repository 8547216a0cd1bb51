"""What following a run costs.

    python -m benchmarks.follow [cost] [idle] [growth] [record] [curve]

Each part but `idle` and `record` plays a trainer that keeps three checkpoints.
`curve` redraws docs/follow.png.
"""

import functools
import itertools
import json
import pathlib
import shutil
import statistics
import tempfile
import warnings
from unittest import mock

import numpy as np
from absl import app, logging
from etils import epath
from safetensors import numpy as safetensors

import optax_ema_ext as oe
from benchmarks import checkpoints, evidence, measuring, training
from optax_ema_ext._checkpoints.history import _hashing, _manifest, _updating
from optax_ema_ext._checkpoints.rules._options import Options
from tests import bucket, commands

PLOT = pathlib.Path(__file__).parent.parent / "docs/follow.png"


def cost(folder):
    """Once the history is full, so that each step also merges two means.

    A second history takes in the same steps without hashing them, and they take turns.
    """
    measuring.fresh(checkpoints.prepare, folder, "full")
    for kind in "hf", "orbax":
        run, rows = folder / "run", []
        sources = sorted(x for x in (folder / kind).iterdir() if x.is_dir())

        def export(run=run):
            opened = oe.posthoc.load(run)
            opened.export(opened.fit(last=1), folder / "one", dtype="float32")

        def hashed(run=run):
            oe.posthoc.update_history(run, folder / "hashed")

        def unhashed(run=run):
            with mock.patch.object(_hashing.Hasher, "write", lambda *_: None):
                oe.posthoc.update_history(run, folder / "unhashed")

        for step in range(1, 18):
            training.keep(sources[step % len(sources)], run, step)
            order = (hashed, unhashed) if step % 2 else (unhashed, hashed)
            seconds = {call: measuring.call(call)[0] for call in order}
            if step > 8:
                once = measuring.call(export)[0]
                rows.append((seconds[hashed], seconds[unhashed], once))
                shutil.rmtree(folder / "one")
        ours, _, once = map(statistics.median, zip(*rows, strict=True))
        ratios = sorted(ours / without for ours, without, _ in rows)
        print(
            f"{kind}: {ours:.2f} s, {ours / once:.2f} times an export's {once:.2f} s, "
            f"and {statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f}) "
            "times the same without hashing"
        )
        for name in ("run", "hashed", "unhashed"):
            shutil.rmtree(folder / name)


def idle(folder):
    """The requests of a look that finds nothing, if the trainer keeps every step."""
    server, url = bucket.fresh("gs")
    with _updating.Writer(f"{url}/run", f"{url}/history", 8, Options()) as writer:
        for step in range(1, 101):
            safetensors.save_file(
                {"w": np.float32([step])}, folder / "model.safetensors"
            )
            server.upload(folder, f"{url}/run/checkpoint-{step}")
            if step in (10, 100):
                list(writer.update())
                server.reset()
                with commands.reads() as reads:
                    list(writer.update())
                requests = server.counts["requests"]
                print(f"Idle at {step} steps: {requests} requests, {len(reads)} reads")


def growth(folder):
    """One follower takes in 1,000 steps of a model with a million weights."""
    run, history, source = folder / "run", folder / "history", folder / "x.safetensors"
    rng, times = np.random.default_rng(0), []
    base = {f"w{n}": rng.normal(size=50_000).astype("f") for n in range(20)}
    for step in range(1, 1001):
        noise = np.float32(rng.normal(0, 0.01))
        safetensors.save_file({k: x + noise for k, x in base.items()}, source)
        training.keep(source, run, step)
        times.append(measuring.call(lambda: oe.posthoc.update_history(run, history))[0])
        if step in (100, 1000):
            disk = sum(x.stat().st_size for x in history.rglob("*") if x.is_file())
            print(
                f"At checkpoint {step}: {1000 * statistics.median(times[-20:]):.0f} "
                f"ms, {measuring.field('VmRSS') / 1e6:.0f} MB of memory, "
                f"{disk / 1e6:.3f} MB of disk"
            )


def _long_run(folder, count):
    """A run of `count` steps, its history, and a record with 6 scores for each step.

    Following so many would take an hour. So the first step's mean is given all the
    steps but the last three, which are followed.
    """
    run, history = folder / "run", folder / "history"
    run.mkdir(parents=True)
    for step in (count - 3, count - 2, count - 1, count):
        safetensors.save_file({"w": np.float32([step])}, run / f"{step}.safetensors")
    oe.posthoc.follow(run, history, once=True, evaluate=len, report=id)
    (run / f"{count - 3}.safetensors").unlink()

    manifest = _manifest.read(epath.Path(history))
    earlier = range(1, count - 2)
    means = {**manifest.means, next(iter(manifest.means)): earlier}
    weights = {**{step: f"{step:020}" for step in earlier}, **manifest.weights}
    manifest = manifest.replace(means=means, weights=weights)
    (history / _manifest.NAME).write_bytes(_manifest.encode(manifest))

    sample = json.loads((history / "scores.jsonl").read_text().splitlines()[0])
    with open(history / "scores.jsonl", "a") as file:
        for step, k in itertools.product(earlier, range(1, 7)):
            row = {"step": step, "name": f"last={k}", "inputs": f"{step}-{k}"}
            row |= {"score": 1000 + k / step, "step_hash": weights[step]}
            print(json.dumps(sample | row), file=file)
    return run, history


def record(folder):
    """A search with its plot, and `select`, as the record and the history grow."""

    def search(run, history):
        plot = history.parent / "curve.png"
        oe.posthoc.follow(run, history, once=True, evaluate=len, plot=plot, report=id)

    def select(run, history):
        opened = oe.posthoc.load(run, history=history)
        opened.select(opened.steps)

    warnings.filterwarnings("ignore", "All .* scores are equal")
    runs = [_long_run(folder / str(count), count) for count in (1000, 10_000)]
    for call in search, select:
        rounds = [
            [measuring.call(functools.partial(call, *x))[0] for x in runs]
            for _ in range(6)
        ]
        short, long = map(statistics.median, zip(*rounds[1:], strict=True))
        print(
            f"{call.__name__}: {short:.3f} s at 1,000 steps and {long:.3f} s at "
            f"10,000, which is {long / short:.1f} times as long"
        )


def curve(folder):
    validation, like = training.loss("language", "validation")
    source = (
        training.run("language", "constant", evidence.best_rate("language"), 0)
        / "plain"
    )
    run, history = folder / "run", folder / "history"

    def evaluate(path):
        loaded = oe.posthoc.load(path).reconstruct(last=1, like=like)
        return {"validation loss": validation(loaded)}

    scoring = {"evaluate": evaluate, "score": "validation loss", "plot": PLOT}
    for step in oe.posthoc.load(source).steps:
        training.keep(source / f"{step}.safetensors", run, step)
        options = {} if step % 400 else scoring
        oe.posthoc.follow(run, history, once=True, report=id, **options)


def main(arguments):
    logging.set_verbosity(logging.ERROR)
    parts = {
        "cost": cost,
        "idle": idle,
        "growth": growth,
        "record": record,
        "curve": curve,
    }
    for name in arguments[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
