"""Brax's SAC, under pmap, with `update_ema` for its target network."""

import pathlib
import tempfile
from unittest import mock

import jax
from brax import envs
from brax.training import pmap
from brax.training.agents.sac import checkpoint
from brax.training.agents.sac import train as sac

import optax_ema_ext as oe
from tests.programs import changing


def with_update_ema(decay="1 - tau"):
    return changing.replaced(
        sac,
        "train",
        "new_target_q_params",
        f"oe.update_ema(training_state.target_q_params, q_params, {decay}, "
        "step=training_state.gradient_steps.lo + 1)",
    )


def train(**options):
    """The last weights. Brax returns only the policy's, but it checks them all."""
    check = mock.Mock(wraps=pmap.assert_is_replicated)
    with mock.patch.object(pmap, "assert_is_replicated", check):
        sac.train(
            envs.get_environment("fast"),
            num_timesteps=464,
            episode_length=16,
            num_envs=4,
            num_eval_envs=2,
            batch_size=16,
            min_replay_size=64,
            **options,
        )
    (state,) = check.call_args.args
    return jax.device_get((state.target_q_params, state.q_params, state.policy_params))


def saved(folder):
    """The policy in a run's checkpoint, by Brax's own call. It saves no target."""
    (step,) = (path for path in folder.iterdir() if path.is_dir())
    return step, checkpoint.load(step)[1]


def main(folder):
    earlier = train(checkpoint_logdir=str(folder / "earlier"))
    with with_update_ema():
        changed = train(checkpoint_logdir=str(folder / "changed"))
        step, policy = saved(folder / "earlier")
    changing.assert_same("The weights", changed, earlier)
    changing.assert_same("The checkpoint", saved(folder / "changed")[1], policy)
    assert changing.distance(oe.load_weights(step, policy, root="1"), policy) == 0
    with with_update_ema(decay="1 - 2 * tau"):
        changing.assert_noticed(train(), earlier)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as name:
        main(pathlib.Path(name))
