"""How good the default search is, and how much time `--jobs` saves.

    python -m benchmarks.search    # Redraws docs/search.png.

The runs are those of benchmarks/evidence.py, at the rates that it found best.
"""

import pathlib
import shlex
import sys

from absl import app, logging

from benchmarks import evidence, measuring, training

SLEEP = 5  # Seconds. The evaluation is best at a window of 20, and does nothing else.
SCRIPT = f"import sys, time; time.sleep({SLEEP}); print(abs(int(sys.argv[1][5:]) - 20))"
PLOT = pathlib.Path(__file__).parent.parent / "docs/search.png"


def against_every_window(task, rate, seed):
    validation, like = training.loss(task, "validation")
    run = evidence.opened(task, "constant", rate, seed)
    fits = {f"last={k}": run.fit(last=k) for k in range(1, len(run.steps) + 1)}
    every = run.search(validation, like=like, fits=fits, budget=len(fits))
    found = run.search(
        lambda params: {"validation loss": validation(params)},
        like=like,
        score="validation loss",
        plot=PLOT if (task, seed) == ("language", 0) else None,
    )
    print(
        f"{task}, seed {seed}: {found.name} in {len(found.scores)} evaluations, "
        f"{found.score - every.score:.5f} above the best of all, {every.name}",
        flush=True,
    )


def jobs(folder):
    evaluate = shlex.join([sys.executable, "-c", SCRIPT, "{name}", "{}"])
    line = (
        sys.executable,
        "-m",
        "optax_ema_ext",
        "search",
        folder,
        f"--evaluate={evaluate}",
    )
    one, four = (measuring.command(*line, f"--jobs={n}")[0] for n in (1, 4))
    print(
        f"--jobs=4 takes {four:.1f} s, which is {four / one:.2f} of one job's "
        f"{one:.1f} s"
    )


def main(_):
    logging.set_verbosity(logging.ERROR)
    for task in evidence.TASKS:
        rate = evidence.best_rate(task)
        for seed in evidence.SEEDS:
            against_every_window(task, rate, seed)
    jobs(training.run(task, "constant", rate, 0) / "plain")


if __name__ == "__main__":
    app.run(main)
