"""Writes checkpoints as people's programs do, and reads them with the real loaders."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy


def orbax(path, tree):
    ocp.PyTreeCheckpointer().save(path, tree)
    return path


def manager(folder, trees, **options):
    """Saves `{step: tree}` under a CheckpointManager."""
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, **options)
    with ocp.CheckpointManager(folder, options=options) as saver:
        for step, tree in trees.items():
            saver.save(step, args=ocp.args.PyTreeSave(tree))
    return folder


def file(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = {name: np.array(x, order="C") for name, x in arrays.items()}
    safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    return path


def hugging_face(folder, arrays, shards=1, name="model"):
    """A model's folder, with what a trainer leaves in it."""
    places = {
        key: f"{name}-{n % shards + 1:05}-of-{shards:05}.safetensors"
        if shards > 1
        else f"{name}.safetensors"
        for n, key in enumerate(arrays)
    }
    for place in set(places.values()):
        file(folder / place, {k: arrays[k] for k in arrays if places[k] == place})
    if shards > 1:
        index = {"metadata": {"total_size": 0}, "weight_map": places}
        (folder / f"{name}.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"}))
    for extra in ("tokenizer.json", "trainer_state.json", "optimizer.pt"):
        (folder / extra).write_text("{}")
    return folder


def read(path):
    """An output's arrays, by their paths joined with dots."""
    if files := [path] if path.is_file() else sorted(path.glob("*.safetensors")):
        return {k: v for x in files for k, v in safetensors.numpy.load_file(x).items()}
    return flat(ocp.PyTreeCheckpointer().restore(path))


def flat(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def level(value):
    """Weights that all equal `value`."""
    return {"b": np.full(2, value, "f"), "w": np.full((2, 3), value, "f")}
