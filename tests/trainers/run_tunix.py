"""Tunix's PeftTrainer on its own Llama, with every weight trained and with LoRA."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import qwix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.sft import checkpoint_manager, peft_trainer

from tests.trainers import judge

CONFIG = llama.ModelConfig(
    num_layers=2,
    vocab_size=64,
    embed_dim=32,
    hidden_dim=64,
    num_heads=2,
    head_dim=16,
    num_kv_heads=2,
    rope_theta=10_000,
    norm_eps=1e-5,
)
BATCH = {
    "input_tokens": np.random.default_rng(0).integers(64, size=(4, 16)),
    "input_mask": np.ones((4, 16), bool),
    "positions": np.tile(np.arange(16), (4, 1)),
    "attention_mask": np.tile(np.tri(16, dtype=bool), (4, 1, 1)),
}


class Tunix(judge.Program):
    packages = ("google-tunix", "jax", "orbax-checkpoint")
    trained = nnx.Param

    def model(self):
        # Tunix starts the MLPs at zero, where they have no gradient.
        model, rng = llama.Llama3(CONFIG, rngs=nnx.Rngs(0)), np.random.default_rng(0)
        noisy = jax.tree.map(
            lambda x: x + rng.normal(0, 0.1, x.shape).astype(x.dtype),
            nnx.state(model, nnx.Param),
        )
        nnx.update(model, noisy)
        return model

    def trainer(self, home, steps=100, every=1):
        config = peft_trainer.TrainingConfig(
            eval_every_n_steps=100,
            max_steps=steps,
            checkpoint_root_directory=str(home),
            checkpointing_options=ocp.CheckpointManagerOptions(
                save_interval_steps=every, max_to_keep=10
            ),
        )
        return peft_trainer.PeftTrainer(self.model(), optax.adamw(1e-3), config)

    def train(self, home, steps, every):
        self.trainer(home, steps, every).train([BATCH] * steps)

    def restore(self, home):
        trainer = self.trainer(home)
        trainer.checkpoint_manager.close()
        return judge.State(
            trainer.train_steps,
            judge.arrays(nnx.state(trainer.model, self.trained)),
            judge.arrays(nnx.state(trainer.optimizer)),
        )

    def serve(self, home, number):
        model, manager = self.model(), checkpoint_manager.CheckpointManager(str(home))
        lora = self.trained is nnx.LoRAParam
        manager.maybe_restore(model, step=number, restore_only_lora_params=lora)
        manager.close()
        return judge.arrays(nnx.state(model, self.trained))


class TunixLora(Tunix):
    trained = nnx.LoRAParam

    def model(self):
        base = super().model()
        lora = qwix.LoraProvider(module_path=".*(gate|up|down)_proj", rank=4, alpha=8)
        inputs = base.get_model_input()
        return qwix.apply_lora_to_model(base, lora, rngs=nnx.Rngs(1), **inputs)


if __name__ == "__main__":
    axes = (jax.sharding.AxisType.Auto,) * 2
    with jax.set_mesh(jax.make_mesh((1, 1), ("fsdp", "tp"), axis_types=axes)):
        judge.main(Tunix(), TunixLora())
