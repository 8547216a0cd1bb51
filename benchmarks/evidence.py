"""What averaging buys: test loss after a constant rate, beside a tuned decay.

    python -m benchmarks.evidence    # Rewrites docs/evidence.json.

Each method gets its own peak rate, tuned on the validation split with seed 0. Every
window is chosen on the validation split too, for each seed by itself.
"""

import functools
import json
import pathlib
import warnings

from absl import app, logging

import optax_ema_ext as oe
from benchmarks import training

SEEDS = range(3)
DECAYS = "linear", "cosine"
RESULTS = pathlib.Path(__file__).parent.parent / "docs/evidence.json"
# For each method: the schedule, the folder, and the checkpoints that it may average.
METHODS = {
    "live": ("constant", "plain", slice(-1, None)),
    "search 16": ("constant", "plain", slice(3, None, 4)),
    "search 64": ("constant", "plain", slice(None)),
    "tracked": ("constant", "tracked", slice(None)),
    "linear": ("linear", "plain", slice(-1, None)),
    "cosine": ("cosine", "plain", slice(-1, None)),
}


def searched(task, run):
    """What the default search chooses on validation, and the test loss of that."""
    (validation, like), (test, _) = (
        training.loss(task, x) for x in ("validation", "test")
    )
    found = run.search(validation, like=like)
    (average,) = run.reconstruct_all([found.fit], like=like)
    return {
        "loss": round(test(average), 5),
        "validation": round(found.score, 5),
        "choice": found.name,
        "evaluations": len(found.scores),
    }


def opened(task, shape, rate, seed, folder="plain"):
    return oe.posthoc.load(training.run(task, shape, rate, seed) / folder)


@functools.cache
def result(task, method, rate, seed):
    shape, folder, steps = METHODS[method]
    run = opened(task, shape, rate, seed, folder)
    return searched(task, run.select(run.steps[steps]))


def tuned(task, method, start):
    """The best rate, and the grid, which grows by factors of 2 until that is inside."""
    best, grid = start, {}
    while untried := [x for x in (best, best * 2, best / 2) if x not in grid]:
        grid[untried[0]] = result(task, method, untried[0], 0)["validation"]
        best = min(grid, key=grid.get)
    return best, dict(sorted(grid.items()))


def cooldowns(task, rate, seed):
    """Live weights, the search and a cooldown, at several steps of one run."""
    run, rows = opened(task, "constant", rate, seed), {}
    for end in training.COOLDOWN_ENDS:
        cooled = oe.posthoc.load(training.cooled(task, rate, seed, end))
        runs = {
            "live": run.select([end]),
            "search": run.select([step for step in run.steps if step <= end]),
            "cooldown": cooled,
        }
        rows[end] = {name: searched(task, x)["loss"] for name, x in runs.items()}
    return rows


def study(task):
    rates, grids, start = {}, {}, training.task(task).learning_rate
    for method in METHODS:
        rates[method], grids[method] = tuned(task, method, start)
        start = rates[method]
    decay = min(DECAYS, key=lambda x: min(grids[x].values()))
    seeds = []
    for seed in SEEDS:
        names = [name for name in METHODS if name not in DECAYS]
        row = {name: result(task, name, rates[name], seed) for name in names}
        row["decay"] = result(task, decay, rates[decay], seed)
        decayed = opened(task, decay, rates[decay], seed)
        row["decay, searched"] = searched(task, decayed)
        row["cooldowns"] = cooldowns(task, rates["search 64"], seed)
        seeds.append(row)
        print(task, seed, row, flush=True)
    return {"rates": rates, "grids": grids, "decay": decay, "seeds": seeds}


def main(_):
    logging.set_verbosity(logging.ERROR)
    # The longest windows reach back to the start of training, and that is meant.
    warnings.filterwarnings("ignore", ".* look like unrelated runs")
    results = {task: study(task) for task in ("flow", "language")}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
