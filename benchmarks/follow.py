"""What following a run costs, and how much of the gain its history keeps.

    python -m benchmarks.follow [cost] [growth] [gain]    # gain redraws
    docs/follow.png.

Each part plays a trainer that keeps three checkpoints.
"""

import json
import os
import pathlib
import shutil
import statistics
import tempfile

import numpy as np
from absl import app, logging
from safetensors import numpy as safetensors

import optax_ema_ext as oe
from benchmarks import checkpoints, evidence, measuring, training

KEPT = 3
PLOT = pathlib.Path(__file__).parent.parent / "docs/follow.png"


def save(source, run, step):
    """Copies a checkpoint into the run as this step, and deletes the oldest."""
    run.mkdir(exist_ok=True)
    copy = shutil.copytree if source.is_dir() else shutil.copy
    copy(source, run / f"{step}{source.suffix}")
    for old in sorted(run.iterdir(), key=lambda x: int(x.stem))[:-KEPT]:
        (shutil.rmtree if old.is_dir() else os.remove)(old)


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
            save(sources[step % len(sources)], run, step)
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
        save(source, run, step)
        times.append(measuring.call(lambda: oe.posthoc.update_history(run, history))[0])
        if step in (100, 1000):
            disk = sum(x.stat().st_size for x in history.rglob("*") if x.is_file())
            print(
                f"At checkpoint {step}: {1000 * statistics.median(times[-20:]):.0f} "
                f"ms, {measuring.field('VmRSS') / 1e6:.0f} MB of memory, "
                f"{disk / 1e6:.3f} MB of disk"
            )


def share(folder, task, rate, seed):
    """The part of the gain in validation loss that each kind of search gets."""
    validation, like = training.loss(task, "validation")
    whole = evidence.opened(task, "constant", rate, seed)
    source = training.run(task, "constant", rate, seed) / "plain"
    run, history = folder / "run", folder / "history"

    def evaluate(path):
        loaded = oe.posthoc.load(path).reconstruct(last=1, like=like)
        return {"validation loss": validation(loaded)}

    for step in whole.steps:
        save(source / f"{step}.safetensors", run, step)
        options = {}
        if (task, seed) == ("language", 0) and step % 400 == 0:
            options = {"evaluate": evaluate, "score": "validation loss", "plot": PLOT}
        oe.posthoc.follow(run, history, once=True, report=id, **options)
    runs = whole, oe.posthoc.load(run, history=history), oe.posthoc.load(run)
    found = [x.search(validation, like=like) for x in runs]
    every, ours, kept = (x.scores["last=1"] - x.score for x in found)
    print(
        f"{task}, seed {seed}: {ours / every:.1%} with the history ({found[1].name}), "
        f"and {kept / every:.1%} with {KEPT} checkpoints alone",
        flush=True,
    )
    shutil.rmtree(run), shutil.rmtree(history)


def gain(folder):
    for task, results in json.loads(evidence.RESULTS.read_text()).items():
        for seed in evidence.SEEDS:
            share(folder, task, results["rates"]["search 64"], seed)


def main(arguments):
    logging.set_verbosity(logging.ERROR)
    parts = {"cost": cost, "growth": growth, "gain": gain}
    for name in arguments[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](pathlib.Path(folder))


if __name__ == "__main__":
    app.run(main)
