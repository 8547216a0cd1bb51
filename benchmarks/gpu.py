"""A donated Adam step on a GPU: bytes a weight, temporary memory and time.

    python -m benchmarks.gpu [--plugin=FOLDER]

If JAX has a GPU, the steps are compiled for it and timed. Otherwise they are compiled
for an H100 by the CUDA plugin in FOLDER, and not run. It fails above a floor.
"""

import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from absl import app, flags, logging

import optax_ema_ext as oe
from benchmarks import h100

PLUGIN = flags.DEFINE_string("plugin", None, "Where `make bench-gpu` put the plugin.")
LEAVES = flags.DEFINE_integer("leaves", 16, "The number of weight matrices.", 1)
SIDE = flags.DEFINE_integer("side", 4096, "The length of their sides.", 1)
TIMED = flags.DEFINE_bool("timed", None, "Run on JAX's backend. By default, if a GPU.")


class Case(NamedTuple):
    averager: optax.GradientTransformation
    floor: tuple[int, int] | None = None  # Bytes a weight over Adam's: most and least.
    temporary: int | None = None  # In float32 leaves.
    on_host: bool = False  # Where the average is when the step begins.


def by_hand(decay=0.999):
    def update(updates, average, params):
        new = optax.tree.cast(optax.apply_updates(params, updates), jnp.float32)
        return updates, optax.incremental_update(new, average, 1 - decay)

    return optax.GradientTransformation(
        lambda x: optax.tree.cast(x, jnp.float32), update
    )


def in_a_field():
    """`update_ema` on the new weights. Its state stands for a trainer's two fields."""

    def init(params):
        return jnp.int32(0), optax.tree.cast(params, jnp.float32)

    def update(updates, state, params):
        step, average = state
        new = optax.apply_updates(params, updates)
        return updates, (step + 1, oe.update_ema(average, new, step=step + 1))

    return optax.GradientTransformation(init, update)


def cases(dtype):
    """An average is read and written in float32. A branch reads the weights again."""
    found = {
        "Adam alone": Case(optax.identity()),
        "by hand, in float32": Case(by_hand()),
        "ema_params": Case(oe.ema_params(), (8, 8), 0),
        "update_ema": Case(in_a_field(), (8, 8), 0),
        "posthoc.track": Case(oe.posthoc.track(), (16, 16), 0),
        "every=16": Case(oe.ema_params(every=16), (8 + dtype.itemsize, 0), 0),
    }
    for every in (1, 16) if dtype == jnp.float32 else ():
        offloaded = oe.ema_params(every=every, offload=True)
        found[f"offload, every={every}"] = Case(offloaded, None, 3, on_host=True)
    return found


def trace(case, dtype):
    """The traced step, and its abstract arguments."""
    tx = optax.chain(optax.adam(1e-3), case.averager)
    device = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "x"), jax.P())

    def step(state, params, grads):
        updates, state = tx.update(grads, state, params)
        return state, optax.apply_updates(params, updates)

    def placed(tree, kind="device"):
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(
                x.shape,
                x.dtype,
                sharding=device.with_memory_kind(kind) if x.ndim else device,
            ),
            tree,
        )

    params = placed([jax.ShapeDtypeStruct((SIDE.value,) * 2, dtype)] * LEAVES.value)
    adam, average = jax.eval_shape(tx.init, params)
    state = placed(adam), placed(average, "pinned_host" if case.on_host else "device")
    arguments = state, params, params
    return jax.jit(step, donate_argnums=(0, 1)).trace(*arguments), arguments


def milliseconds(compiled, arguments):
    """The median of 7 samples of 16 steps, after one to warm up."""
    state, params, grads = jax.tree.map(
        lambda x: jax.device_put(jnp.zeros(x.shape, x.dtype), x.sharding), arguments
    )
    samples = []
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(16):
            state, params = compiled(state, params, grads)
        jax.block_until_ready((state, params))
        samples.append((time.perf_counter() - start) / 16)
    return 1e3 * statistics.median(samples[1:])


def is_at_floor(case, dtype, most, least, temporary):
    adam = 7 * dtype.itemsize  # It reads the gradient, and updates three arrays.
    if least < adam - 0.1:
        raise ValueError("No step moves less than Adam's. Has XLA's text changed?")
    if case.floor and max(most - case.floor[0], least - case.floor[1]) > adam + 0.1:
        return False
    return case.temporary is None or temporary < case.temporary + 0.1


def main(_):
    logging.set_verbosity(logging.WARNING)
    timed = jax.default_backend() == "gpu" if TIMED.value is None else TIMED.value
    if not timed and not PLUGIN.value:
        raise app.UsageError("Without a GPU, pass --plugin, or run `make bench-gpu`.")
    where = jax.devices()[0].device_kind if timed else "H100 (compiled, not run)"
    print(f"jax {jax.__version__}, {where}: {LEAVES.value} leaves of {SIDE.value}^2")
    leaf, over = SIDE.value**2, []
    for dtype in map(jnp.dtype, ("float32", "bfloat16")):
        print(f"\n{dtype.name:<22}bytes a weight: most, least; temporary leaves")
        for name, case in cases(dtype).items():
            traced, arguments = trace(case, dtype)
            if timed:
                compiled = traced.lower().compile()
                program = compiled.as_text()
                memory = compiled.memory_analysis().temp_size_in_bytes
                note = f"{milliseconds(compiled, arguments):9.2f} ms"
            else:
                (program, memory), note = h100.build(traced, PLUGIN.value), ""
            moved = [h100.traffic(program, x) / leaf / LEAVES.value for x in (max, min)]
            figures = *moved, memory / leaf / 4
            if not (is_at_floor(case, dtype, *figures) or where == "cpu"):
                over.append(f"{dtype.name} {name}")
            print(f"  {name:<28}" + "".join(f"{x:7.1f}" for x in figures) + note)
    if over:
        sys.exit(f"Not at the floor: {', '.join(over)}.")


if __name__ == "__main__":
    app.run(main)
