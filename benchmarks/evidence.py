"""What averaging buys: test loss after a constant rate, beside a real decay.

    python -m benchmarks.evidence    # Rewrites docs/evidence.json.

Every window is chosen on the validation split, for each seed by itself.
"""

import json
import pathlib
import tempfile
import warnings

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from absl import app, logging
from flax import nnx

import optax_ema_ext as oe
from benchmarks import tasks

STEPS, SAVES, WARM_UP, SEEDS = 6400, 16, 100, range(3)
LASTS, COOLDOWNS = (2, 3, 4, 6, 8), (800, 1600, 2400, 3200, 4800)
WIDTHS = (0.02, 0.04, 0.06, 0.08, 0.11, 0.14, 0.18)
RESULTS = pathlib.Path(__file__).parent.parent / "docs/evidence.json"


def train(task, seed, schedule):
    """Yields the step, the optimizer's state and the weights, at each save."""
    graph, params = nnx.split(task.build(nnx.Rngs(seed)))
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
    tx = optax.chain(adam, oe.posthoc.track())

    @jax.jit
    def update(state, params, n):
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), n))
        grads = jax.grad(lambda x: nnx.merge(graph, x)(task.batch(keys[0]), keys[1]))
        updates, state = tx.update(grads(params), state, params)
        return state, optax.apply_updates(params, updates)

    state = tx.init(params)
    for step in range(1, STEPS + 1):
        state, params = update(state, params, step)
        if step % (STEPS // SAVES) == 0:
            yield step, state, params


def compare(task, seed, folder):
    """For each method: the test loss, and the setting that validation chose."""
    peak = task.learning_rate
    constant = optax.warmup_constant_schedule(0, peak, WARM_UP)
    with (
        ocp.CheckpointManager(folder / "plain") as manager,
        oe.posthoc.SnapshotWriter(folder / "tracked") as writer,
    ):
        for step, state, live in train(task, seed, constant):
            manager.save(step, args=ocp.args.StandardSave(live))
            writer.save(state, live)
    cosine = optax.warmup_cosine_decay_schedule(0, peak, WARM_UP, STEPS)
    *_, (_, _, decayed) = train(task, seed, cosine)

    graph = nnx.graphdef(task.build(nnx.Rngs(seed)))
    loss = jax.jit(lambda params, x: nnx.merge(graph, params)(x, jax.random.key(99)))
    plain, tracked = (oe.posthoc.load(folder / x) for x in ("plain", "tracked"))

    def best(run, fits):
        averages = dict(
            zip(fits, run.reconstruct_all(fits.values(), like=live), strict=True)
        )
        choice = min(averages, key=lambda x: loss(averages[x], task.validation))
        return averages[choice], choice

    def cooldown(steps):
        return optax.linear_schedule(1, 0, steps, transition_begin=STEPS - steps)

    found = {
        "live": (live, None),
        "last": best(plain, {k: plain.fit(last=k) for k in LASTS}),
        "anneal": best(plain, {n: plain.fit(anneal=cooldown(n)) for n in COOLDOWNS}),
        "tracked": best(tracked, {width: tracked.fit(width) for width in WIDTHS}),
        "cosine": (decayed, None),
    }
    return {
        name: {"loss": round(float(loss(params, task.test)), 5), "choice": choice}
        for name, (params, choice) in found.items()
    }


def main(_):
    logging.set_verbosity(logging.ERROR)
    warnings.filterwarnings("ignore", "This average is rebuilt")
    results = {}
    for name, task in {"language": tasks.language(), "flow": tasks.flow()}.items():
        rows = results[name] = []
        for seed in SEEDS:
            with tempfile.TemporaryDirectory() as folder:
                rows.append(compare(task, seed, pathlib.Path(folder)))
            print(name, seed, rows[-1], flush=True)
        for method in rows[0]:
            print(f"  {method:<8}{np.mean([x[method]['loss'] for x in rows]):.4f}")
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
