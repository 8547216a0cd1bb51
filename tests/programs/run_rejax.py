"""rejax's SAC, vmapped over two seeds, with `update_ema` for its target network."""

import pathlib
import tempfile

import jax
import rejax
from flax import serialization
from rejax.algos.mixins import TargetNetworkMixin

import optax_ema_ext as oe
from tests.programs import changing

SEEDS = jax.random.split(jax.random.PRNGKey(0), 2)


def with_update_ema(decay="self.polyak"):
    return changing.replaced(
        TargetNetworkMixin,
        "maybe_update_target_params",
        "new_target_params",
        f"oe.update_ema(target_params, params, {decay}, step=step // self.num_envs)",
    )


def train(start):
    jax.clear_caches()
    return jax.jit(jax.vmap(lambda state: SAC.train(train_state=state)[0]))(start)


def weights(state):
    return state.critic_target_params, state.critic_ts.params, state.actor_ts.params


SAC = rejax.SAC.create(
    env="Pendulum-v1",
    total_timesteps=150,
    eval_freq=150,
    fill_buffer=50,
    buffer_size=1000,
    batch_size=32,
).replace(eval_callback=lambda *_: ())


def main(folder):
    start = jax.vmap(SAC.init_state)(SEEDS)
    earlier = train(start)
    with with_update_ema():
        changing.assert_same("The weights", weights(train(start)), weights(earlier))
    with with_update_ema(decay="self.polyak - 0.001"):
        changing.assert_noticed(weights(train(start)), weights(earlier))

    path = folder / "state.msgpack"  # rejax leaves saving to Flax.
    path.write_bytes(serialization.to_bytes(earlier))
    with with_update_ema():
        resumed = train(serialization.from_bytes(start, path.read_bytes()))
    changing.assert_same("Resumed", weights(resumed), weights(train(earlier)))
    target = oe.load_weights(
        path, start.critic_target_params, root="critic_target_params"
    )
    assert changing.distance(target, earlier.critic_target_params) == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(pathlib.Path(name))
