"""What averaging buys: test loss with and without it, under several schedules.

    python -m benchmarks.evidence    # Rewrites docs/evidence.json.

Each method gets its own rates, tuned on the validation split with seed 0. Every window
is chosen on the validation split too, for each seed by itself.
"""

import functools
import json
import pathlib
import tempfile
import warnings

from absl import app, logging

import optax_ema_ext as oe
from benchmarks import training

TASKS, SEEDS = ("flow", "language"), range(3)
RESULTS = pathlib.Path(__file__).parent.parent / "docs/evidence.json"
LAST, ALL = slice(-1, None), slice(None)


def opened(task, shape, rate, seed, folder="plain"):
    return oe.posthoc.load(training.run(task, shape, rate, seed) / folder)


def best_rate(task):
    """The constant rate that the recorded results found best for a search."""
    return json.loads(RESULTS.read_text())[task]["methods"]["search 64"]["rates"][0]


def best(task, run):
    """The default search on the validation split, and the average that it chose."""
    validation, like = training.loss(task, "validation")
    found = run.search(validation, like=like)
    return found, next(run.reconstruct_all([found.fit], like=like))


def searched(task, run):
    found, average = best(task, run)
    return {
        "loss": round(training.loss(task, "test")[0](average), 5),
        "validation": round(found.score, 5),
        "choice": found.name,
        "evaluations": len(found.scores),
    }


def among(shape, steps, folder, task, seed, rate):
    """A search among these of a run's checkpoints. With one, it is just scored."""
    run = opened(task, shape, rate, seed, folder)
    return searched(task, run.select(run.steps[steps]))


def followed(task, seed, rate):
    """A search of a run that keeps few checkpoints, and has the default history."""
    source = training.run(task, "constant", rate, seed) / "plain"
    with tempfile.TemporaryDirectory() as folder:
        run, history = pathlib.Path(folder, "run"), pathlib.Path(folder, "history")
        for step in oe.posthoc.load(source).steps:
            training.keep(source / f"{step}.safetensors", run, step)
            oe.posthoc.update_history(run, history)
        return searched(task, oe.posthoc.load(run, history=history))


@functools.cache
def average_at(step, task, seed, rate):
    run = opened(task, "constant", rate, seed)
    return best(task, run.select([x for x in run.steps if x <= step]))[1]


def short_cooldown(length, is_from_average, task, seed, rate, start):
    """`start` is the cooldown's first learning rate, and `rate` the run's before it."""
    end = training.STEPS
    average = functools.partial(average_at, end - length, task, seed, rate)
    options = {"length": length, "average": average if is_from_average else None}
    path = training.cooled(task, rate, seed, end, rate=start, **options)
    return searched(task, oe.posthoc.load(path))


def _among(shape, steps, folder="plain"):
    return functools.partial(among, shape, steps, folder)


# Each takes the task, the seed, and then the rates that are tuned.
METHODS = {
    "live": _among("constant", LAST),
    "search 16": _among("constant", slice(3, None, 4)),
    "search 64": _among("constant", ALL),
    "last 3": _among("constant", slice(-training.KEPT, None)),
    "history": followed,
    "tracked": _among("constant", ALL, "tracked"),
    "linear": _among("linear", LAST),
    "linear, searched": _among("linear", ALL),
    "cosine": _among("cosine", LAST),
    "cosine10": _among("cosine10", LAST),
    "cosine10, searched": _among("cosine10", ALL),
}
SHORT_COOLDOWNS = {
    f"{length} from {name}": functools.partial(short_cooldown, length, name != "live")
    for length in training.SHORT_COOLDOWNS
    for name in ("live", "average")
}


def tuned(method, task, rates):
    """Doubles or halves one rate at a time until nothing helps, and runs every seed."""
    grid = {}

    def neighbours():
        yield rates
        for n, rate in enumerate(rates):
            yield from ((*rates[:n], rate * x, *rates[n + 1 :]) for x in (2, 0.5))

    while untried := [x for x in neighbours() if x not in grid]:
        grid[untried[0]] = method(task, 0, *untried[0])
        rates = min(grid, key=lambda x: grid[x]["validation"])
    return {
        "rates": rates,
        "grid": [[*x, grid[x]["validation"]] for x in sorted(grid)],
        "seeds": [grid[rates], *(method(task, seed, *rates) for seed in SEEDS[1:])],
    }


def long_cooldowns(task, seed, rate):
    """Live weights, the search and a cooldown, at several steps of one run."""
    run, rows = opened(task, "constant", rate, seed), {}
    for end in training.COOLDOWN_ENDS:
        runs = {
            "live": run.select([end]),
            "search": run.select([step for step in run.steps if step <= end]),
            "cooldown": oe.posthoc.load(training.cooled(task, rate, seed, end)),
        }
        rows[end] = {name: searched(task, x)["loss"] for name, x in runs.items()}
    return rows


def study(task):
    results, rates = {}, (training.task(task).learning_rate,)
    for name, method in (METHODS | SHORT_COOLDOWNS).items():
        if name in SHORT_COOLDOWNS:
            (rate,) = results["search 64"]["rates"]
            rates = rate, rate / (8 if name.endswith("average") else 2)
        results[name] = tuned(method, task, rates)
        rates = results[name]["rates"]
        print(task, name, results[name], flush=True)
    (rate,) = results["search 64"]["rates"]
    cooldowns = [long_cooldowns(task, seed, rate) for seed in SEEDS]
    return {"methods": results, "cooldowns": cooldowns}


def main(_):
    logging.set_verbosity(logging.ERROR)
    # The longest windows reach back to the start of training, and that is meant.
    warnings.filterwarnings("ignore", ".* look like unrelated runs")
    results = {task: study(task) for task in TASKS}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
