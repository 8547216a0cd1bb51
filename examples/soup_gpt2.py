"""Fine-tunes distilgpt2 several times, and searches for a soup and an interpolation.

    pip install ".[finetune]"
    python examples/soup_gpt2.py [--text=FILE] [--steps=24] [--folder=out/soup]

The last fine-tune has far too high a rate, so a plain mean would be spoiled by it. The
command does the same as this script's two searches:

    optax-ema search out/soup/rate-* --strategy=soup --score=loss \\
        --evaluate="python examples/evaluate_gpt2.py {}"
"""

import pathlib

import finetune_gpt2 as gpt2
import jax
from absl import app, flags, logging
from safetensors.numpy import save_file

import optax_ema_ext as oe

RATES = 3e-4, 5e-4, 8e-4, 1e-2


def main(_):
    logging.set_verbosity(logging.WARNING)
    folder = pathlib.Path(gpt2.FOLDER.value)
    folder.mkdir(parents=True, exist_ok=True)
    (rows, held_out), base = gpt2.load_rows(), gpt2.load_params()
    save_file(jax.device_get(base), folder / "base.safetensors")
    paths = [folder / f"rate-{rate}.safetensors" for rate in RATES]
    for seed, (rate, path) in enumerate(zip(RATES, paths, strict=True)):
        *_, (_, _, params) = gpt2.train(base, rows, gpt2.STEPS.value, rate, seed)
        save_file(jax.device_get(params), path)

    for strategy, inputs in (
        ("soup", paths),
        ("interpolate", [folder / "base.safetensors", paths[2]]),
    ):
        run = oe.posthoc.load(inputs)
        found = run.search(
            lambda average: {"loss": gpt2.evaluate(average, held_out)},
            like=base,
            score="loss",
            strategy=strategy,
            plot=folder / f"{strategy}.png",
        )
        run.export(found.fit, folder / f"{strategy}.safetensors", overwrite=True)
        print(f"\n{strategy} of {', '.join(x.name for x in inputs)}\n{found}")


if __name__ == "__main__":
    flags.set_default(gpt2.STEPS, 24)
    flags.set_default(gpt2.FOLDER, "out/soup")
    app.run(main)
