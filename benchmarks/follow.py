"""What following a run costs.

    python -m benchmarks.follow [cost] [growth] [curve]

Each part plays a trainer that keeps three checkpoints. `curve` redraws docs/follow.png.
"""

import pathlib
import shutil
import statistics
import tempfile

import numpy as np
from absl import app, logging
from safetensors import numpy as safetensors

import optax_ema_ext as oe
from benchmarks import checkpoints, evidence, measuring, training

PLOT = pathlib.Path(__file__).parent.parent / "docs/follow.png"


def cost(folder):
    """Once the history is full, so that each step also merges two means."""
    measuring.fresh(checkpoints.prepare, folder, "full")
    for kind in "hf", "orbax":
        run, history, pairs = folder / "run", folder / "history", []
        sources = sorted(x for x in (folder / kind).iterdir() if x.is_dir())

        def export(run=run):
            opened = oe.posthoc.load(run)
            opened.export(opened.fit(last=1), folder / "one", dtype="float32")

        def take_in(run=run, history=history):
            oe.posthoc.update_history(run, history)

        for step in range(1, 14):
            training.keep(sources[step % len(sources)], run, step)
            seconds = measuring.call(take_in)[0]
            if step > 8:
                pairs.append((seconds, measuring.call(export)[0]))
                shutil.rmtree(folder / "one")
        ours, once = map(statistics.median, zip(*pairs, strict=True))
        print(f"{kind}: {ours:.2f} s, {ours / once:.2f} times an export's {once:.2f} s")
        shutil.rmtree(run), shutil.rmtree(history)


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
    parts = {"cost": cost, "growth": growth, "curve": curve}
    for name in arguments[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
