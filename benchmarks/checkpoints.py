"""The mean of 10 bfloat16 checkpoints of SmolLM2-135M, as whole commands.

    python -m benchmarks.checkpoints [--mergekit=path/to/mergekit-yaml] [--baseline=DIR]

The checkpoints are the published weights plus a random walk, and are in the page cache.
Python caches bytecode, and contenders take turns. The small model has 3 of the 30
layers and a tenth of the words; the large one has each leaf three times.
"""

import argparse
import json
import os
import pathlib
import shutil
import statistics
import sys
import tempfile

from benchmarks import measuring

MODEL, COUNT = "HuggingFaceTB/SmolLM2-135M-Instruct", 10

BARE_READ = """
import pathlib, shutil, sys
files = sorted(pathlib.Path(sys.argv[1]).glob("*/model.safetensors"))
buffer = bytearray(2**20)
for path in files[:-1]:
    with open(path, "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
pathlib.Path(sys.argv[2]).mkdir()
shutil.copy(files[-1], sys.argv[2])
"""
SAFETENSORS_BY_HAND = """
import pathlib, sys, ml_dtypes, numpy as np, safetensors.numpy as st
files = sorted(pathlib.Path(sys.argv[1]).glob("*/model.safetensors"))
sums = {k: v.astype(np.float32) for k, v in st.load_file(files[0]).items()}
for path in files[1:]:
    for k, v in st.load_file(path).items():
        sums[k] += v
pathlib.Path(sys.argv[2]).mkdir()
mean = {k: (v / len(files)).astype(ml_dtypes.bfloat16) for k, v in sums.items()}
st.save_file(mean, sys.argv[2] + "/model.safetensors")
"""
ORBAX_BY_HAND = """
import sys, ml_dtypes, numpy as np, orbax.checkpoint as ocp
manager = ocp.CheckpointManager(sys.argv[1])
first, *steps = manager.all_steps()
restore = lambda step: manager.restore(step, args=ocp.args.PyTreeRestore())
sums = {k: v.astype(np.float32) for k, v in restore(first).items()}
for step in steps:
    for k, v in restore(step).items():
        sums[k] += v
mean = {k: (v / (len(steps) + 1)).astype(ml_dtypes.bfloat16) for k, v in sums.items()}
ocp.PyTreeCheckpointer().save(sys.argv[2], mean)
"""


def prepare(folder, size):
    """Writes the run as Hugging Face folders, and under a CheckpointManager."""
    import ml_dtypes
    import numpy as np
    import orbax.checkpoint as ocp
    import safetensors.numpy as st
    from huggingface_hub import hf_hub_download

    weights = st.load_file(hf_hub_download(MODEL, "model.safetensors"))
    config = json.loads(pathlib.Path(hf_hub_download(MODEL, "config.json")).read_text())
    if size == "small":
        weights = {
            k: v
            for k, v in weights.items()
            if ".layers." not in k or int(k.split(".")[2]) < 3
        }
        words = weights["model.embed_tokens.weight"]
        weights["model.embed_tokens.weight"] = words[: len(words) // 10]
    if size == "large":
        weights = {f"{n}.{k}": v for n in range(3) for k, v in weights.items()}
    weights, rng = (
        {k: np.float32(v) for k, v in weights.items()},
        np.random.default_rng(0),
    )
    with ocp.CheckpointManager(folder / "orbax") as manager:
        for step in range(100, 100 * COUNT + 1, 100):
            for array in weights.values():
                array += 0.01 * (rng.random(array.shape, np.float32) - 0.5)
            stored = {k: v.astype(ml_dtypes.bfloat16) for k, v in weights.items()}
            path = folder / "hf" / f"checkpoint-{step}"
            path.mkdir(parents=True)
            st.save_file(stored, path / "model.safetensors", {"format": "pt"})
            (path / "config.json").write_text(json.dumps(config))
            manager.save(step, args=ocp.args.PyTreeSave(stored))
    return sum(x.size for x in weights.values())


def contenders(folder, output, mergekit, baseline):
    ours = [sys.executable, "-m", "optax_ema_ext", "average", f"--last={COUNT}"]
    script = [sys.executable, "-c"]
    field = {
        "start-up (--help)": [*ours, "--help"],
        "start-up (a bad flag)": ["sh", "-c", '! "$@"', "sh", *ours, "--bad"],
        "safetensors: optax-ema": [*ours, folder / "hf", f"--output={output}"],
        "safetensors: bare read": [*script, BARE_READ, folder / "hf", output],
        "safetensors: by hand": [*script, SAFETENSORS_BY_HAND, folder / "hf", output],
        "Orbax: optax-ema": [*ours, folder / "orbax", f"--output={output}"],
        "Orbax: by hand": [*script, ORBAX_BY_HAND, folder / "orbax", output],
    }
    if baseline:
        own = {k: x for k, x in field.items() if "optax_ema_ext" in x}
        field |= {f"{k}, baseline": ["env", "-C", baseline, *x] for k, x in own.items()}
    if mergekit:
        models = [
            {"model": str(x), "parameters": {"weight": 1}}
            for x in (folder / "hf").iterdir()
        ]
        recipe = {"models": models, "merge_method": "linear", "dtype": "bfloat16"}
        (folder / "recipe.yml").write_text(json.dumps(recipe))
        options = "--no-copy-tokenizer", "--no-write-model-card"
        field["safetensors: mergekit"] = [
            mergekit,
            folder / "recipe.yml",
            output,
            *options,
        ]
    return field


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mergekit", help="The mergekit-yaml of another environment.")
    parser.add_argument("--baseline", help="Another checkout, to time beside this one.")
    parser.add_argument("--sizes", nargs="+", default=["small", "full", "large"])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for size in options.sizes:
        with tempfile.TemporaryDirectory() as name:
            folder = pathlib.Path(name)
            count = measuring.fresh(prepare, folder, size)
            field = contenders(
                folder,
                folder / "out",
                size == "full" and options.mergekit,
                options.baseline,
            )
            results = {name: [] for name in field}
            for _ in range(options.repeats):
                for name, arguments in field.items():
                    results[name].append(measuring.command(*arguments))
                    shutil.rmtree(folder / "out", ignore_errors=True)
        print(f"\n{count / 1e6:.1f}M weights: median time, its range, and peak memory")
        for name, rows in sorted(results.items()):
            seconds, peaks = zip(*rows, strict=True)
            print(
                f"  {name:<34}{statistics.median(seconds):6.2f} s "
                f"({min(seconds):.2f}-{max(seconds):.2f}){max(peaks) / 1e6:8.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
