"""What following a run costs.

    python -m benchmarks.follow [cost] [idle] [growth] [curve]

Each part but `idle` plays a trainer that keeps three checkpoints.
`curve` redraws docs/follow.png.
"""

import pathlib
import shutil
import statistics
import tempfile
from unittest import mock

import numpy as np
from absl import app, logging
from safetensors import numpy as safetensors

import optax_ema_ext as oe
from benchmarks import checkpoints, evidence, measuring, training
from optax_ema_ext._io.inputs._selection import Options
from optax_ema_ext.posthoc._history import _hashing, _updating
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
    parts = {"cost": cost, "idle": idle, "growth": growth, "curve": curve}
    for name in arguments[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
