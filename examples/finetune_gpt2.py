"""Fine-tunes distilgpt2 in bfloat16, with layer-wise rates and averaged weights.

    pip install ".[finetune]"
    python examples/finetune_gpt2.py [--text=FILE] [--steps=96] [--folder=out/gpt2]

It keeps one average while it trains. It also saves checkpoints, searches them for the
best window, and plots the score of each window that it tried.

The weights come from the Hugging Face hub, as one flat dict of arrays. The default
text is the language reference that ships with Python.
"""

import functools
import pathlib
import pydoc_data.topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer
from tqdm import trange

import optax_ema_ext as oe

TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to train on.")
STEPS = flags.DEFINE_integer("steps", 96, "Training steps.", lower_bound=1)
FOLDER = flags.DEFINE_string("folder", "out/gpt2", "A new folder for the results.")
RATE = flags.DEFINE_float("learning_rate", 6e-4, "The rate at the output.", 0)

MODEL, LAYERS, HEADS = "distilbert/distilgpt2", 6, 12
LENGTH, BATCH, HELD_OUT, CHECKPOINTS = 64, 2, 32, 12


def load_params():
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {
        name.removeprefix("transformer."): jnp.asarray(value, jnp.bfloat16)
        for name, value in weights.items()
        if not name.endswith(".attn.bias")  # A causal mask, not a weight.
    }


def load_rows():
    """Rows of tokens to train on, and rows from the end of the text to test on."""
    if TEXT.value:
        text = pathlib.Path(TEXT.value).read_text(encoding="utf-8-sig")
    else:
        text = "\n".join(dict.fromkeys(pydoc_data.topics.topics.values()))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    tokens = tokenizer.encode(text).ids
    if len(tokens) < 2 * HELD_OUT * LENGTH:
        raise app.UsageError(
            f"--text needs {2 * HELD_OUT * LENGTH} tokens; it has {len(tokens)}."
        )
    rows = np.reshape(tokens[: len(tokens) // LENGTH * LENGTH], (-1, LENGTH))
    return rows[:-HELD_OUT], rows[-HELD_OUT:]


@jax.jit
def loss(params, tokens):
    p = optax.tree.cast(params, jnp.float32)  # Stored in bfloat16, run in float32.

    def dense(name, x):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def norm(name, x):
        return (
            jax.nn.standardize(x, epsilon=1e-5) * p[f"{name}.weight"]
            + p[f"{name}.bias"]
        )

    x = p["wte.weight"][tokens] + p["wpe.weight"][:LENGTH]
    for h in (f"h.{n}" for n in range(LAYERS)):
        qkv = dense(f"{h}.attn.c_attn", norm(f"{h}.ln_1", x))
        qkv = jnp.unstack(qkv.reshape(*tokens.shape, 3, HEADS, -1), axis=2)
        mixed = jax.nn.dot_product_attention(*qkv, is_causal=True)
        x += dense(f"{h}.attn.c_proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{h}.mlp.c_fc", norm(f"{h}.ln_2", x)))
        x += dense(f"{h}.mlp.c_proj", hidden)
    logits = norm("ln_f", x[:, :-1]) @ p["wte.weight"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def make_optimizer(params, rate):
    embeddings = "wte.*", "wpe.*"
    labels = oe.label_tree(params, {embeddings: "frozen"}, default="trained")
    decayed = oe.mask_tree(params, "*.weight", exclude="*ln_*")
    groups = {
        "frozen": optax.set_to_zero(),
        "trained": optax.adamw(rate, b2=0.95, weight_decay=0.1, mask=decayed),
    }
    by_depth = oe.layerwise_decay(
        params, 0.8, layers="h", before=embeddings, after="ln_f"
    )
    _, totals = oe.label_table(params, by_depth).split("\n\n")
    print(totals, end="\n\n", flush=True)
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.multi_transform(groups, labels),
        by_depth,
        oe.power_ema(0.2, mask=("h.*", "ln_f.*")),  # Frozen weights need no average.
    )


def evaluate(params, rows):
    return np.mean([loss(params, batch) for batch in np.split(rows, 4)])


def train(params, rows, steps, rate, seed=0):
    """Yields the number, the optimizer's state and the weights after each step."""
    tx, rng = make_optimizer(params, rate), np.random.default_rng(seed)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(opt_state, params, tokens):
        grads = jax.grad(loss)(params, tokens)
        updates, opt_state = tx.update(grads, opt_state, params)
        return opt_state, optax.apply_updates(params, updates)

    state = tx.init(params), jax.tree.map(jnp.copy, params)
    for n in trange(1, steps + 1, desc="training"):
        state = jax.block_until_ready(step(*state, rng.choice(rows, BATCH)))
        yield n, *state


def main(_):
    logging.set_verbosity(logging.WARNING)
    folder = pathlib.Path(FOLDER.value)
    if (folder / "run").exists():
        raise app.UsageError(f"{folder} holds an earlier run. Pass another --folder.")
    (rows, held_out), start = load_rows(), load_params()
    scores = {"pretrained": evaluate(start, held_out)}
    (folder / "run").mkdir(parents=True)
    for n, opt_state, params in train(start, rows, STEPS.value, RATE.value):  # noqa: B007
        if (STEPS.value - n) % max(STEPS.value // CHECKPOINTS, 1) == 0:
            save_file(jax.device_get(params), folder / f"run/step-{n}.safetensors")
    scores["live"] = evaluate(params, held_out)
    scores["power_ema"] = evaluate(oe.get_ema(opt_state, params), held_out)

    run = oe.posthoc.load(folder / "run")
    found = run.search(
        lambda average: evaluate(average, held_out),
        like=params,
        plot=folder / "search.png",
    )
    run.export(found.fit, folder / "best.safetensors")
    scores[found.name] = found.score

    print(f"\n{found}")
    print(f"\n{'weights':<12}held-out loss")
    for name, score in scores.items():
        print(f"{name:<12}{score:.3f}")


if __name__ == "__main__":
    app.run(main)
