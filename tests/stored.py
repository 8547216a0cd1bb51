"""Writes checkpoints as people's programs do, and reads them with the real loaders."""

import datetime
import json
import os
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
import tensorstore as ts
from flax import serialization, traverse_util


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


def live_step(run, step, arrays):
    """A step that appears at once, with an exact time, as a follower may be looking."""
    path = file(run.with_name(f"saving-{step}"), arrays)
    os.utime(path, ns=(0, time.time_ns()))
    run.mkdir(exist_ok=True)
    path.replace(run / f"{step}.safetensors")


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


def levanter(folder, arrays, step=0):
    """As Levanter saves: uncompressed zarr3 arrays in one OCDBT store."""
    rows = []
    for name, x in arrays.items():
        x, name = np.asarray(x), name.replace(".", "/")
        grid = {"name": "regular", "configuration": {"chunk_shape": x.shape}}
        metadata = {"shape": x.shape, "data_type": x.dtype.name, "chunk_grid": grid}
        spec = _levanter_spec(folder, name) | {"metadata": metadata}
        ts.open(spec, create=True).result().write(x).result()
        rows.append(
            {
                "path": name,
                "shape": x.shape,
                "dtype": x.dtype.name,
                "chunk_shape": x.shape,
            }
        )
    manifest = {"format_version": 1, "array_driver": "zarr3", "kvstore_driver": "ocdbt"}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"arrays": rows}))
    now = datetime.datetime.now().isoformat()
    metadata = {"step": step, "timestamp": now, "is_temporary": True}
    (folder / "metadata.json").write_text(json.dumps(metadata))
    return folder


def _levanter_spec(folder, name):
    base = {"driver": "file", "path": f"{folder}/"}
    return {
        "driver": "zarr3",
        "kvstore": {"driver": "ocdbt", "base": base, "path": name},
    }


def npz(path, arrays, save=np.savez):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as out:
        save(out, **{name.replace(".", "/"): x for name, x in arrays.items()})
    return path


def msgpack(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialization.to_bytes(nested(arrays)))
    return path


def nested(arrays):
    return traverse_util.unflatten_dict(arrays, sep=".")


def read(path):
    """An output's arrays, by their paths joined with dots."""
    path = pathlib.Path(path).resolve()
    files = [path] if path.is_file() else sorted(path.iterdir())
    if found := [x for x in files if x.suffix == ".safetensors"]:
        return {k: v for x in found for k, v in safetensors.numpy.load_file(x).items()}
    if found := [x for x in files if x.suffix == ".npz"]:
        with np.load(*found) as arrays:
            return {
                k.replace("/", "."): x.view(jnp.bfloat16) if x.dtype == "V2" else x
                for k, x in arrays.items()
            }
    if found := [x for x in files if x.suffix == ".msgpack" or x == path]:
        return flat(serialization.msgpack_restore(found[0].read_bytes()))
    if (path / "manifest.json").exists():
        names = [
            x["path"]
            for x in json.loads((path / "manifest.json").read_text())["arrays"]
        ]
        opened = {x: ts.open(_levanter_spec(path, x)).result() for x in names}
        return {k.replace("/", "."): x.read().result() for k, x in opened.items()}
    return flat(ocp.PyTreeCheckpointer().restore(path))


def flat(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def level(value):
    """Weights that all equal `value`."""
    return {"b": np.full(2, value, "f"), "w": np.full((2, 3), value, "f")}


# Each format: how a step's name ends, and how to write arrays with dotted names there.
FORMATS = {
    "orbax": ("", lambda path, arrays: orbax(path, nested(arrays))),
    "safetensors": (".safetensors", file),
    "hugging_face": ("", hugging_face),
    "sharded": ("", lambda path, arrays: hugging_face(path, arrays, shards=2)),
    "levanter": ("", levanter),
    "npz": (".npz", npz),
    "compressed_npz": (".npz", lambda path, x: npz(path, x, np.savez_compressed)),
    "msgpack": ("", msgpack),
    "flax_folder": ("", lambda path, x: msgpack(path / "flax_model.msgpack", x).parent),
}


def run(folder, kind, trees):
    """Saves `{step: arrays}` in one of the formats. It returns the steps' paths."""
    suffix, write = FORMATS[kind]
    return [write(folder / f"step-{step}{suffix}", x) for step, x in trees.items()]


def trainer_run(*trees, shards=2):
    """Writes run/checkpoint-1, ... in the working folder; by default of 1, 2 and 6."""
    for n, tree in enumerate(trees or map(level, (1, 2, 6)), 1):
        hugging_face(pathlib.Path(f"run/checkpoint-{n}"), tree, shards)
