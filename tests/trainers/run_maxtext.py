"""MaxText's pre-training program, on synthetic data."""

import pathlib

import maxtext
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.trainers.pre_train import train
from maxtext.utils import model_creation_utils, train_utils

from tests.trainers import judge

CONFIG = pathlib.Path(maxtext.__file__).parent / "configs/decoupled_base_test.yml"
SETTINGS = """
    hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false
    dataset_type=synthetic enable_checkpointing=true dtype=float32
    base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=2 head_dim=16
    base_num_query_heads=2 base_num_kv_heads=2 vocab_size=64
    max_target_length=16 max_prefill_predict_length=8 per_device_batch_size=4
    learning_rate=1e-3 learning_rate_schedule_steps=100 warmup_steps_fraction=0
"""


def arguments(home, *more):
    place = [f"base_output_directory={home.parent}", f"run_name={home.name}"]
    return ["train", str(CONFIG), *SETTINGS.split(), *place, *more]


class MaxText(judge.Program):
    packages = ("maxtext", "jax", "orbax-checkpoint")
    checkpoints = "checkpoints"

    def train(self, home, steps, every, *more):
        # MaxText counts from 0, so its checkpoint 12 follows 13 updates.
        train.main(
            arguments(home, f"steps={steps + 1}", f"checkpoint_period={every}", *more)
        )

    def restore(self, home):
        config, recorder = train.initialize(arguments(home, "steps=10000"))
        state = train_utils.setup_train_loop(config, recorder)[-1]
        return judge.State(
            int(train.get_first_step(state.model, state)),
            judge.arrays(nnx.state(state.model, nnx.Param)),
            judge.arrays(nnx.state(state.optimizer)),
        )

    def serve(self, home, number):
        path = f"load_parameters_path={home}/checkpoints/{number}/items"
        config = pyconfig.initialize(arguments(home.with_name("serving"), path))
        model, _ = model_creation_utils.from_pretrained(config)
        return judge.arrays(nnx.state(model, nnx.Param))


if __name__ == "__main__":
    judge.main(MaxText())
