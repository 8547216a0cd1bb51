"""Trains a flow-matching model, resumes it, and ends with its best average.

    pip install ".[posthoc]"
    python examples/train_flow.py [--steps=4000] [--save_every=200] [--folder=out/flow]

The optimizer keeps two averages. The checkpoint manager keeps only four steps, and a
follower beside it remembers the others, scores averages, and saves the best one. Run it
again with more --steps, and both go on from where they were.
"""

import concurrent.futures
import functools
import pathlib

import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
from absl import app, flags, logging
from flax import nnx

import optax_ema_ext as oe

STEPS = flags.DEFINE_integer("steps", 4000, "Training steps.", lower_bound=1)
SAVE_EVERY = flags.DEFINE_integer("save_every", 200, "Steps between saves.", 1)
FOLDER = flags.DEFINE_string("folder", "out/flow", "Where all the results go.")

BATCH, HELD_OUT, WIDTH = 256, 16384, 128
TX = optax.chain(
    optax.adam(1e-2),
    oe.ema_params(0.99, name="short"),
    oe.power_ema(0.1, name="long"),
)


class Velocity(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(3, WIDTH, rngs=rngs)
        self.middle = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.last = nnx.Linear(WIDTH, 2, rngs=rngs)

    def __call__(self, points, times):
        x = nnx.silu(self.first(jnp.concatenate([points, times], axis=-1)))
        return self.last(nnx.silu(self.middle(x)))


def sample_data(key, count):
    """Points near eight spots on a circle."""
    spot_key, noise_key = jax.random.split(key)
    angles = jax.random.randint(spot_key, (count,), 0, 8) * jnp.pi / 4
    spots = 3 * jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-1)
    return spots + 0.1 * jax.random.normal(noise_key, spots.shape)


def flow_loss(model, key, count):
    """The model predicts the straight path from noise to a point of the data."""
    data_key, noise_key, time_key = jax.random.split(key, 3)
    data = sample_data(data_key, count)
    noise = jax.random.normal(noise_key, data.shape)
    times = jax.random.uniform(time_key, (count, 1))
    velocity = model(noise + times * (data - noise), times)
    return jnp.mean((velocity - (data - noise)) ** 2)


@nnx.jit
def held_out_loss(model):
    return flow_loss(model, jax.random.key(0), HELD_OUT)  # Steps count from 1.


def build():
    model = Velocity(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, TX, wrt=nnx.Param)
    return nnx.Dict(model=model, optimizer=optimizer)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def train_step(graph, state, step):
    run = nnx.merge(graph, state)
    grads = nnx.grad(flow_loss)(run.model, jax.random.key(step), BATCH)
    run.optimizer.update(run.model, grads)
    return nnx.state(run)


def train(checkpoints, until):
    """Trains from the latest checkpoint, if there is one, as a restarted job would."""
    graph, state = nnx.split(build())
    options = ocp.CheckpointManagerOptions(max_to_keep=4)
    with ocp.CheckpointManager(checkpoints, options=options) as manager:
        start = manager.latest_step() or 0
        if start:
            state = manager.restore(start, args=ocp.args.StandardRestore(state))
            print(f"Resumed at step {start}.")
        for step in range(start + 1, until + 1):
            state = train_step(graph, state, step)
            if step % SAVE_EVERY.value == 0 or step == until:
                manager.save(step, args=ocp.args.StandardSave(state))
    return nnx.merge(graph, state)


def load(path):
    return oe.load_weights(path, nnx.eval_shape(lambda: Velocity(nnx.Rngs(0))))


def follow(folder):
    """A real job would run `optax-ema follow` in a process of its own."""
    oe.posthoc.follow(
        folder / "checkpoints",
        folder / "history",
        root="model",
        evaluate=lambda path: held_out_loss(load(path)),
        output=folder / "best",
        poll=0.1,
        until=STEPS.value,
        idle=60,  # So that it also ends if training fails.
    )


def main(_):
    logging.set_verbosity(logging.ERROR)
    folder = pathlib.Path(FOLDER.value).resolve()
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    halfway = STEPS.value // (2 * SAVE_EVERY.value) * SAVE_EVERY.value
    with concurrent.futures.ThreadPoolExecutor() as pool:
        follower = pool.submit(follow, folder)
        train(folder / "checkpoints", until=halfway)
        run = train(folder / "checkpoints", until=STEPS.value)
        follower.result()

    models = {
        "live": run.model,
        "short average": oe.get_ema(run.optimizer, run.model, name="short"),
        "long average": oe.get_ema(run.optimizer, run.model, name="long"),
        "follower's best": load(folder / "best"),
    }
    print(f"\n{'weights':<18}held-out loss")
    for name, model in models.items():
        print(f"{name:<18}{held_out_loss(model):.4f}")


if __name__ == "__main__":
    app.run(main)
