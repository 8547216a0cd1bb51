"""Prints the held-out loss of distilgpt2 weights, for `optax-ema search`.

    python examples/finetune_gpt2.py
    optax-ema search out/gpt2/run --evaluate="python examples/evaluate_gpt2.py {}" \\
        --score=loss

An evaluation script takes the path of an average, and prints its score.
"""

import pathlib

import finetune_gpt2
from absl import app, logging
from safetensors.numpy import load_file


def main(argv):
    logging.set_verbosity(logging.WARNING)
    if len(argv) != 2:
        raise app.UsageError("Pass one .safetensors file, or a folder that holds one.")
    path = pathlib.Path(argv[1])
    params = load_file(path / "model.safetensors" if path.is_dir() else path)
    _, held_out = finetune_gpt2.load_rows()
    print(f"held-out loss: {finetune_gpt2.evaluate(params, held_out):.6f}")


if __name__ == "__main__":
    app.run(main)
