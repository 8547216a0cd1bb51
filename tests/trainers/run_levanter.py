"""Levanter's train_lm program, on random tokens."""

import equinox as eqx
import haliax as hax
import jax
import tokenizers
import transformers
from levanter import checkpoint
from levanter.data.dataset import ListAsyncDataset
from levanter.data.text.datasets import DirectDatasetComponent, LmDataConfig
from levanter.data.text.examples import GrugLmExample
from levanter.distributed import DistributedConfig
from levanter.main import train_lm
from levanter.models.llama import LlamaConfig
from levanter.optim.config import AdamConfig
from levanter.tracker import NoopConfig
from levanter.trainer import Trainer, TrainerConfig

from tests.trainers import judge

VOCAB = hax.Axis("vocab", 64)


def make_config(home, steps=100, every=1):
    # Llama's default tokenizer is on the Hub, so give it one on disk.
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCAB.size)}, "0")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="1"
    ).save_pretrained(tokenizer := str(home.with_name("tokenizer")))
    tokens = jax.random.randint(jax.random.key(0), (8, 16), 0, VOCAB.size)
    examples = ListAsyncDataset([GrugLmExample.causal(x) for x in tokens])
    return train_lm.TrainLmConfig(
        data=LmDataConfig(
            tokenizer=tokenizer,
            components={"random": DirectDatasetComponent({"train": examples})},
            shuffle=False,
        ),
        model=LlamaConfig(
            max_seq_len=16,
            hidden_dim=32,
            intermediate_dim=64,
            num_layers=2,
            num_heads=2,
            num_kv_heads=2,
            tokenizer=tokenizer,
        ),
        optimizer=AdamConfig(learning_rate=1e-3, warmup=0, lr_schedule="constant"),
        trainer=TrainerConfig(
            id=home.name,
            num_train_steps=steps + 1,  # Levanter's step-12 follows 13 updates.
            train_batch_size=8,
            checkpointer=checkpoint.CheckpointerConfig(
                base_path=str(home.parent), keep=[{"every": every}]
            ),
            log_dir=home.with_name("logs"),
            log_jaxprs=False,
            log_xla_hlo=False,
            tracker=NoopConfig(),
            distributed=DistributedConfig(initialize_jax_distributed=False),
            require_accelerator=False,
        ),
    )


class Levanter(judge.Program):
    packages = ("marin-levanter", "jax", "tensorstore")
    prefix = "step-"
    refusal = "arrays in OCDBT checkpoint"

    def train(self, home, steps, every):
        train_lm.main(make_config(home, steps, every))

    def restore(self, home):
        config, key = make_config(home), jax.random.PRNGKey(1)
        config.trainer.initialize()
        optimizer = config.optimizer.build(config.trainer.num_train_steps)
        with Trainer(
            config.trainer, optimizer, lambda *_: 0.0, add_default_hooks=False
        ) as trainer:
            state = trainer.initial_state(
                key, model_init=lambda: config.model.build(VOCAB, key=key)
            )
        return judge.State(
            int(state.step), judge.arrays(state.model), judge.arrays(state.opt_state)
        )

    def serve(self, home, number):
        config, key = make_config(home), jax.random.PRNGKey(1)
        with config.trainer.use_device_mesh():
            like = eqx.filter_eval_shape(config.model.build, VOCAB, key=key)
            path = home / f"step-{number}"
            return judge.arrays(checkpoint.load_checkpoint(like, path, subpath="model"))


if __name__ == "__main__":
    judge.main(Levanter())
