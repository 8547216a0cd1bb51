"""Real libraries on either side: their checkpoints and averages in, our results out.

Run it with `make producers`; it needs torch, and downloads distilgpt2 and t5-small.
"""

import contextlib
import itertools
import pathlib
import re
import shutil
import subprocess
import sys
import tempfile

import diffusers
import diffusers.training_utils
import ema_pytorch
import numpy as np
import peft
import torch
import transformers

import optax_ema_ext as oe
from tests import record_peers


def average(*words):
    command = [sys.executable, "-m", "optax_ema_ext", "average", *map(str, words)]
    subprocess.run(command, check=True)


def assert_mean(found, inputs):
    states = [model.state_dict() for model in inputs]
    assert found.state_dict().keys() == states[0].keys()
    assert any(not torch.equal(x, states[-1][k]) for k, x in states[0].items())
    for key, value in found.state_dict().items():
        mean = torch.stack([state[key].double() for state in states]).mean(0)
        torch.testing.assert_close(value, mean.to(value.dtype), atol=1e-9, rtol=2e-7)


def load(cls, folder):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report  # No missing or unexpected keys.
    return model


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def train(model, folder):
    """Leaves checkpoint-4, -8 and -12, and a final model beside them."""
    data = [{"input_ids": x, "labels": x} for x in torch.randint(64, (32, 8))]
    options = transformers.TrainingArguments(
        folder, max_steps=12, save_steps=4, learning_rate=1e-3, use_cpu=True
    )
    trainer = transformers.Trainer(model, options, train_dataset=data)
    trainer.train()
    trainer.save_model()
    return [folder / f"checkpoint-{step}" for step in (8, 12)]


def check_transformers(folder):
    cls, last = transformers.AutoModelForCausalLM, train(llama(), folder / "run")
    inputs = [load(cls, path) for path in last]
    average(folder / "run", "--last=2", f"--output={folder}/out")
    assert_mean(load(cls, folder / "out"), inputs)
    for model, size in zip(inputs, ("20KB", "9KB"), strict=True):
        model.bfloat16().save_pretrained(folder / size, max_shard_size=size)
    average(folder / "20KB", folder / "9KB", f"--output={folder}/soup")
    assert_mean(load(cls, folder / "soup"), inputs)


def check_peft(folder):
    last = train(peft.get_peft_model(llama(), peft.LoraConfig()), folder / "run")
    average(folder / "run", "--last=2", f"--output={folder}/out")
    *inputs, found = (
        peft.PeftModel.from_pretrained(llama(), path)
        for path in [*last, folder / "out"]
    )
    assert_mean(found, inputs)


def check_diffusers(folder):
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    for step in (500, 1000):
        for weight in unet.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        pipeline.save_pretrained(folder / f"run/checkpoint-{step}")
    inputs = [load(type(unet), path) for path in folder.glob("run/*/unet")]
    average(folder / "run", "--last=2", f"--output={folder}/out")
    assert_mean(diffusers.DDPMPipeline.from_pretrained(folder / "out").unet, inputs)
    average(folder / "run", "--last=2", "--root=unet", f"--output={folder}/unet")
    assert_mean(load(type(unet), folder / "unet"), inputs)


def check_hub(folder):
    """A published model, and a changed copy whose file has other buffers."""
    for name, cls in (
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ):
        first, second = (cls.from_pretrained(name) for _ in range(2))
        for weight in second.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        second.save_pretrained(folder / "copy")
        for inputs in itertools.permutations([f"hf://{name}", folder / "copy"]):
            average(*inputs, "--nostrict", f"--output={folder}/out")
            assert_mean(cls.from_pretrained(folder / "out"), [first, second])
            shutil.rmtree(folder / "out")


def check_moving():
    """The rows of docs/porting.md: each peer's second half, from its own first."""
    model = torch.nn.Linear(3, 2)
    timm = record_peers.load("timm", "timm/utils/model_ema.py")
    a = timm.ModelEmaV3(model, use_warmup=True)
    b = diffusers.training_utils.EMAModel(model.parameters())
    c = ema_pytorch.EMA(model)
    txs = (
        oe.compat.timm(use_warmup=True),
        oe.compat.diffusers(),
        oe.compat.ema_pytorch(),
    )

    def arrays(tensors):
        return {k: v.detach().float().cpu().numpy().copy() for k, v in tensors.items()}

    for n in range(1, 411):
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        a.update(model, step=n), b.step(model.parameters()), c.update()
        live = arrays(dict(model.named_parameters()))
        shadows = dict(zip(live, b.shadow_params, strict=True))
        theirs = [
            *map(arrays, (a.module.state_dict(), shadows, c.ema_model.state_dict()))
        ]
        if n == 205:
            rows = zip(txs, theirs, (n, b.optimization_step, int(c.step)), strict=True)
            states = [oe.set_ema(tx.init(live), x, step=step) for tx, x, step in rows]
        elif n > 205:
            states = [
                tx.update(None, x, live)[1] for tx, x in zip(txs, states, strict=True)
            ]
            for state, expected in zip(states, theirs, strict=True):
                for key, x in oe.get_ema(state).items():
                    np.testing.assert_allclose(x, expected[key], atol=1e-5, rtol=0)
    print("timm, diffusers and ema-pytorch match their own second halves.")


def check_the_recipe_for_peft(folder):
    """It runs the manual's own code, up to the block that writes the adapter."""
    page = (pathlib.Path(__file__).parents[1] / "docs/recipes.md").read_text()
    blocks = re.findall(r"(?s)```python\n(.*?)```", page.partition("`peft.Peft")[0])
    names = {}
    with contextlib.chdir(folder):
        exec("\n".join(blocks), names)
    averaged, x = names["averaged"], names["x"]

    linear = torch.nn.Linear(4, 2)
    linear.weight.data = torch.tensor(np.array(averaged.layers[0].kernel[...]).T)
    linear.bias.data = torch.tensor(np.array(averaged.layers[0].bias[...]))
    base = torch.nn.ModuleDict({"layers": torch.nn.Sequential(linear)})
    inputs = torch.tensor(np.array(x))
    assert not np.allclose(linear(inputs).detach(), averaged(x), atol=0.01)
    model = peft.PeftModel.from_pretrained(base, folder / "adapter")
    outputs = model.base_model.model.layers(inputs).detach()
    np.testing.assert_allclose(outputs, averaged(x), atol=1e-5)
    print("PEFT computes what the averaged NNX LoRA does.")


if __name__ == "__main__":
    check_moving()
    checks = check_transformers, check_peft, check_diffusers, check_hub
    for check in (*checks, check_the_recipe_for_peft):
        with tempfile.TemporaryDirectory() as name:
            check(pathlib.Path(name))
    for library in (transformers, peft, diffusers):
        print(f"{library.__name__} {library.__version__} loads the average.")
