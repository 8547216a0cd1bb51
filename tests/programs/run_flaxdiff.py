"""FlaxDiff's trainer, under shard_map, with `update_ema` for its `ema_params`."""

import contextlib
import io
import pathlib
import tempfile

import jax
import numpy as np
import optax
from flax import linen
from flaxdiff import inputs, schedulers, trainer

import optax_ema_ext as oe
from tests.programs import changing

STEPS, BATCH = 200, 4


class Denoiser(linen.Module):
    @linen.compact
    def __call__(self, x, temb):
        hidden = linen.Conv(8, (3, 3))(x) + temb.reshape(-1, 1, 1, 1) / 1000
        return linen.Conv(3, (3, 3))(linen.gelu(hidden))


def batches():
    rng = np.random.default_rng(0)
    while True:
        yield {"image": rng.integers(256, size=(BATCH, 8, 8, 3))}


def with_update_ema(decay="decay"):
    return changing.replaced(
        trainer.TrainState,
        "apply_ema",
        "new_ema_params",
        f"oe.update_ema(self.ema_params, self.params, {decay}, step=self.step)",
    )


def train(folder, **options):
    """Trains and saves with FlaxDiff's own calls, and returns the last state."""
    log = io.StringIO()
    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        run = trainer.GeneralDiffusionTrainer(
            Denoiser(),
            optax.adam(1e-2),
            schedulers.CosineNoiseScheduler(1000),
            inputs.DiffusionInputConfig("image", (8, 8, 3), conditions=[]),
            jax.random.PRNGKey(0),
            name="diffusion",
            checkpoint_base_path=str(folder),
            **options,
        )
        run.wandb = None
        step = run._define_train_step(BATCH)
        _, last, state, keys = run.train_loop(
            run.state, step, batches(), STEPS, run.latest_step, run.rngstate
        )
        run.save(step=last, state=state, rngstate=keys)
    return state


def main(folder):
    earlier = train(folder / "earlier")
    with with_update_ema():
        changed = train(folder / "changed")
    changing.assert_same("The average", changed.ema_params, earlier.ema_params)
    assert changing.distance(changed.params, earlier.params) == 0
    with with_update_ema(decay="decay - 1e-4"):
        changing.assert_noticed(train(folder / "wrong").ema_params, earlier.ema_params)

    run = str(folder / "earlier/diffusion")
    expected = train(folder / "expected", load_from_checkpoint=run)
    with with_update_ema():
        resumed = train(folder / "resumed", load_from_checkpoint=run)
    changing.assert_same("Resumed", resumed.ema_params, expected.ema_params)
    loaded = oe.load_weights(run, earlier.params, root="state/ema_params")
    assert changing.distance(loaded, earlier.ema_params) == 0
    try:
        oe.load_ema(run)
    except ValueError as error:
        print(error)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    with tempfile.TemporaryDirectory() as name:
        main(pathlib.Path(name))
