"""Kauldron's Trainer on a small Flax model, with a checkpointed Grain iterator."""

import flax.linen as nn
import numpy as np
import optax
from kauldron import kd
from kauldron.train import checkpoint_state

from tests.trainers import judge

EXAMPLES = [
    {"x": x, "y": np.sin(x[:2])}
    for x in np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32)
]


class Model(nn.Module):
    x: kd.kontext.Key = "batch.x"

    @nn.compact
    def __call__(self, x):
        return {"y": nn.Dense(2)(nn.tanh(nn.Dense(16)(x)))}


def make_trainer(home, steps=100, every=1, **more):
    return kd.train.Trainer(
        workdir=home,
        train_ds=kd.data.py.DataSource(
            EXAMPLES, batch_size=32, shuffle=True, num_workers=0
        ),
        model=Model(),
        train_losses={"l2": kd.losses.L2(preds="preds.y", targets="batch.y")},
        optimizer=optax.adam(1e-3),
        num_train_steps=steps,
        checkpointer=kd.ckpts.Checkpointer(save_interval_steps=every),
        **more,
    )


class Kauldron(judge.Program):
    packages = ("kauldron", "jax", "orbax-checkpoint")
    checkpoints, prefix = "checkpoints", "ckpt_"
    refusal = "Array has been deleted"

    def train(self, home, steps, every):
        make_trainer(home, steps, every).train()

    def restore(self, home):
        trainer = make_trainer(home)
        state, _, _ = trainer.checkpointer.restore(
            checkpoint_state.CheckpointState(
                trainer.init_state(), trainer._chrono, iter(trainer.train_ds)
            )
        )
        return judge.State(
            int(state.step), judge.arrays(state.params), judge.arrays(state.opt_state)
        )

    def serve(self, home, number):
        with kd.ckpts.SimpleCheckpointLoader(workdir=home, step=number) as loader:
            trainer = make_trainer(home.with_name("serving"), init_transform=loader)
            return judge.arrays(trainer.init_state().params)


if __name__ == "__main__":
    judge.main(Kauldron())
