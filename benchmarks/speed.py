"""Time, memory and compile time of our averager, beside its peers.

Contenders take turns, one step each. A sample is the mean of 16 steps, so that it
holds one blend of `every=16`. A ratio is the median over samples, with its range.
"""

import functools
import gc
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from absl import app, flags

import optax_ema_ext as oe
from benchmarks import contenders

DECAY, BLOCK = 0.999, 16
ADAM = optax.adam(1e-3)


def transformer(layers, width):
    shapes = {"embed": (8 * width, width)}
    for n in range(layers):
        for name, shape in (
            ("qkv", (1, 3)),
            ("out", (1, 1)),
            ("up", (1, 4)),
            ("down", (4, 1)),
        ):
            shapes[f"l{n}_{name}_kernel"] = tuple(width * k for k in shape)
            shapes[f"l{n}_{name}_bias"] = (width * shape[1],)
        shapes |= {f"l{n}_norm{k}": (width,) for k in (1, 2)}
    return shapes


def small(leaves):
    return {f"w{n}": (16, 8 * (1 + n % 8)) for n in range(leaves)}


TREES = {
    "25M": transformer(12, 408),
    "250M": transformer(12, 1280),
    "2000": small(2000),
}
PARTS = flags.DEFINE_list(
    "parts", [*TREES, "field", "compile", "scaling"], "What to measure."
)
SAMPLES = flags.DEFINE_integer("samples", 5, "Samples of 16 steps.", lower_bound=1)


def fill(shapes, seed=0):
    rng = np.random.default_rng(seed)
    return {k: jnp.asarray(rng.random(s, np.float32)) for k, s in shapes.items()}


def race(steps, block=BLOCK, samples=None, warm_up=2):
    """Seconds per step of each of `steps`, one value a sample."""
    gc.collect()
    gc.freeze()  # Or a contender pays for scanning what earlier parts left alive.
    times = {name: [] for name in steps}
    rng, names = np.random.default_rng(0), list(steps)
    for _ in range(warm_up + block * (samples or SAMPLES.value)):
        for name in rng.permutation(names):
            start = time.perf_counter()
            jax.block_until_ready(steps[name]())
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - start)
    gc.unfreeze()
    return {k: np.reshape(v[warm_up:], (-1, block)).mean(1) for k, v in times.items()}


def ratio(a, b):
    return f"{np.median(a / b):.2f} ({np.min(a / b):.2f}-{np.max(a / b):.2f})"


def row(*cells):
    print(
        f"  {cells[0]:<34}" + "".join(f"{cell:>20}" for cell in cells[1:]), flush=True
    )


def last(outputs):
    """One output to wait for: a compiled function's outputs are ready together."""
    return jax.tree.leaves(outputs)[-1]


def nbytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def blend_alone(params):
    narrow = optax.tree.cast(params, jnp.bfloat16)
    module = contenders.to_torch(params)
    peers = {
        "optax.incremental_update": (contenders.by_hand(DECAY), params),
        "nnx.EMA": (contenders.flax_nnx(DECAY), params),
        "Haiku": (contenders.haiku(DECAY), params),
        "torch swa_utils": (contenders.torch_swa_utils(DECAY), module),
        "ema-pytorch": (contenders.torch_ema_pytorch(DECAY), module),
    }
    half_width = oe.ema_params(DECAY, accumulator_dtype=jnp.bfloat16)
    field = {"a + p (the floor)": (contenders.floor(), params)} | peers
    field["ema_params"] = contenders.ours(oe.ema_params(DECAY)), params
    field["update_ema"] = contenders.in_a_field(DECAY), params
    field["power_ema"] = contenders.ours(oe.power_ema()), params
    field["ema_params, all bfloat16"] = contenders.ours(half_width), narrow
    states = {name: x.init(weights) for name, (x, weights) in field.items()}

    def step(name, update, weights):
        states[name] = update(states[name], weights)
        return last(states[name])

    times = race(
        {k: functools.partial(step, k, x.step(), w) for k, (x, w) in field.items()}
    )
    best = min(peers, key=lambda name: np.median(times[name]))
    row("The blend alone", "ms", "GB/s", "over fastest peer")
    for name, samples in times.items():
        moved = 3 * nbytes(narrow if "bfloat16" in name else params)
        median = np.median(samples)
        row(
            name,
            f"{1e3 * median:.2f}",
            f"{moved / median / 1e9:.1f}",
            ratio(samples, times[best]),
        )
    count = optax.tree.size(params)
    for name in ("ema_params", "ema_params, all bfloat16"):
        row(f"{name}: state", f"{nbytes(states[name]) / count:.3f} B/weight")


def one_field():
    """Contenders update the same buffers, whose place in memory affects the time."""
    updates = {
        "optax.incremental_update": lambda average, params, _: optax.incremental_update(
            params, average, 1 - DECAY
        ),
        "update_ema": lambda average, params, step: oe.update_ema(
            average, params, DECAY, step=step
        ),
    }
    compiled = {k: jax.jit(update, donate_argnums=0) for k, update in updates.items()}

    def measure(params):
        average, steps = [contenders.copy(params)], itertools.count(1)

        def step(name):
            average[0] = compiled[name](average[0], params, next(steps))
            return last(average)

        return race({name: functools.partial(step, name) for name in compiled})

    row("One field, by turns", "incremental, ms", "update_ema, ms", "ratio")
    for size in ("25M", "250M"):
        theirs, ours = measure(fill(TREES[size])).values()
        medians = (f"{1e3 * np.median(x):.2f}" for x in (theirs, ours))
        row(size, *medians, ratio(ours, theirs))


def train_steps():
    """Each: the average's init, and a step on (params, Adam's state, average)."""

    def chained(averager):
        def step(params, adam, average, grads):
            tx = optax.chain(ADAM, averager)
            updates, (adam, average) = tx.update(grads, (adam, average), params)
            return optax.apply_updates(params, updates), adam, average

        return averager.init, step

    def by_hand(params, adam, average, grads):
        params, adam, _ = chained(optax.identity())[1](params, adam, (), grads)
        return params, adam, optax.incremental_update(params, average, 1 - DECAY)

    return {
        "Adam": chained(optax.identity()),
        "Adam + by hand": (contenders.copy, by_hand),
        "Adam + ema_params": chained(oe.ema_params(DECAY)),
        "Adam + ema_params(every=16)": chained(oe.ema_params(DECAY, every=BLOCK)),
    }


def build(step, *arguments):
    return jax.jit(step, donate_argnums=(0, 1, 2)).lower(*arguments).compile()


def with_adam(params, grads):
    shared = [contenders.copy(params), ADAM.init(params)]
    averages, compiled = {}, {}
    for name, (init, step) in train_steps().items():
        averages[name] = init(params)
        compiled[name] = build(step, *shared, averages[name], grads)

    def step(name):
        *shared[:], averages[name] = compiled[name](*shared, averages[name], grads)
        return last(shared[0])

    times = race({name: functools.partial(step, name) for name in compiled})
    temporary = {k: v.memory_analysis().temp_size_in_bytes for k, v in compiled.items()}
    row(
        f"With Adam, {optax.tree.dtype(params)} weights",
        "ms",
        "over Adam",
        "over by hand",
        "extra temp MiB",
    )
    for name, samples in times.items():
        row(
            name,
            f"{1e3 * np.median(samples):.2f}",
            ratio(samples, times["Adam"]),
            ratio(samples, times["Adam + by hand"]),
            f"{(temporary[name] - temporary['Adam']) / 2**20:.3f}",
        )


def compile_time(shapes):
    params = {k: jax.ShapeDtypeStruct(v, jnp.float32) for k, v in shapes.items()}
    adam = jax.eval_shape(ADAM.init, params)

    def cold(fn, donated, *arguments):
        jax.clear_caches()
        jax.jit(fn, donate_argnums=donated).lower(*arguments).compile()

    jobs = {}
    for name, (init, step) in list(train_steps().items())[1:3]:
        average = jax.eval_shape(init, params)
        jobs[name] = functools.partial(
            cold, step, (0, 1, 2), params, adam, average, params
        )
    times = race(jobs, block=1, samples=3, warm_up=0)
    row(f"Trace and compile, {len(params):,} leaves", "s", "over by hand")
    for name, samples in times.items():
        base = times["Adam + by hand"]
        row(name, f"{np.median(samples):.2f}", ratio(samples, base))


def scaling():
    def jobs(shapes):
        params, tx = fill(shapes), oe.ema_params(DECAY)
        update, state = contenders.ours(tx).step(), [tx.init(params)]

        def step():
            state[0] = update(state[0], params)
            return last(state)

        return {
            "update": step,
            "get_ema": lambda: oe.get_ema(state[0], params),
            "label_tree": lambda: oe.label_tree(
                params, {name: name for name in params}
            ),
        }

    row("Ten times the size", "small, ms", "large, ms", "ratio")
    pairs = {
        "weights": (TREES["25M"], TREES["250M"]),
        "leaves": (small(200), small(2000)),
    }
    for grown, pair in pairs.items():
        for (name, one), ten in zip(
            jobs(pair[0]).items(), jobs(pair[1]).values(), strict=True
        ):
            times = race({"one": one, "ten": ten}, block=4)
            medians = (f"{1e3 * np.median(x):.2f}" for x in times.values())
            row(f"{name}, {grown}", *medians, ratio(times["ten"], times["one"]))


def main(_):
    print(
        f"jax {jax.__version__}, torch {torch.__version__},",
        jax.devices()[0].device_kind,
    )
    for part in PARTS.value:
        print()
        if part in TREES:
            params = fill(TREES[part])
            print(f"{optax.tree.size(params):,} weights in {len(params):,} leaves")
            blend_alone(params)
            gc.collect()
            with_adam(params, fill(TREES[part], seed=1))
            if part == "25M":
                narrow = optax.tree.cast(params, jnp.bfloat16)
                with_adam(narrow, narrow)
        elif part == "compile":
            compile_time(transformer(30, 1024))
            compile_time(TREES["2000"])
        else:
            {"field": one_field, "scaling": scaling}[part]()


if __name__ == "__main__":
    app.run(main)
