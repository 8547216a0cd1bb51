"""The Hugging Face Trainer on a small Llama."""

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from tests.trainers import judge

CONFIG = transformers.LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    tie_word_embeddings=True,
)
TOKENS = torch.randint(64, (8, 16), generator=torch.Generator().manual_seed(0))


def arrays(tensors):
    return {name: x.detach().numpy().copy() for name, x in tensors.items()}


class Restored(Exception):
    """Stops the Trainer once it has loaded a checkpoint, and carries what it loaded."""


class Watcher(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, model, optimizer, **_):
        moments = {
            f"{index}.{name}": value
            for index, values in optimizer.state_dict()["state"].items()
            for name, value in values.items()
        }
        raise Restored(state.global_step, arrays(model.state_dict()), arrays(moments))


class Transformers(judge.Program):
    packages = ("transformers", "torch", "accelerate")
    prefix = "checkpoint-"

    def train(self, home, steps, every, callbacks=None):
        transformers.set_seed(0)
        arguments = transformers.TrainingArguments(
            output_dir=str(home),
            max_steps=steps,
            save_steps=every,
            learning_rate=1e-3,
            lr_scheduler_type="constant",
            use_cpu=True,
            report_to="none",
            disable_tqdm=True,
        )
        resume = home.exists() and get_last_checkpoint(home) is not None
        transformers.Trainer(
            transformers.LlamaForCausalLM(CONFIG),
            arguments,
            train_dataset=[{"input_ids": x, "labels": x} for x in TOKENS],
            callbacks=callbacks,
        ).train(resume_from_checkpoint=resume)

    def restore(self, home):
        try:
            self.train(home, 100, 1, [Watcher()])
        except Restored as restored:
            return judge.State(*restored.args)
        raise AssertionError("The Trainer did not begin.")

    def serve(self, home, number):
        model, problems = transformers.AutoModelForCausalLM.from_pretrained(
            home / f"checkpoint-{number}", output_loading_info=True
        )
        assert not any(problems.values()), problems
        return arrays(model.state_dict())


if __name__ == "__main__":
    judge.main(Transformers())
