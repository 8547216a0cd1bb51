"""safetensors files, read and written a piece at a time.

The format is the length of a JSON header, the header, and the arrays end to end.
"""

import functools
import json
import math
import os
from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
from etils import epath

from optax_ema_ext._io import _locations, _sources
from optax_ema_ext._io._sources import Box, Spec, Stream
from optax_ema_ext._tree import _paths
from optax_ema_ext._tree._paths import Key

SUFFIX = ".safetensors"
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def nbytes(spec: Spec) -> int:
    return math.prod(spec.shape) * spec.dtype.itemsize


def _offsets(specs: Mapping[Key, Spec], start: int) -> dict[Key, int]:
    offsets = {}
    for key, spec in specs.items():
        offsets[key], start = start, start + nbytes(spec)
    return offsets


def _runs(shape: tuple[int, ...], box: Box) -> Iterable[int]:
    """Where each contiguous run of `box` starts, in elements. All are equally long."""
    cut = max((n for n, size in enumerate(shape) if box[n] != (0, size)), default=0)
    starts = np.zeros(1, np.int64)
    for axis, (start, stop) in enumerate(box[: cut + 1]):
        along = np.arange(start, stop if axis < cut else start + 1)
        starts = np.add.outer(starts, along * math.prod(shape[axis + 1 :])).reshape(-1)
    return starts.tolist()


def _seek_runs(
    file: BinaryIO, offset: int, spec: Spec, box: Box, array: np.ndarray
) -> Iterable[np.ndarray]:
    """Moves to each run of `box` in turn, and yields that run of `array` as bytes."""
    if array.size:
        starts = list(_runs(spec.shape, box))
        runs = array.reshape(len(starts), -1).view(np.uint8)
        for start, run in zip(starts, runs, strict=True):
            file.seek(offset + start * spec.dtype.itemsize)
            yield run


class _Header(NamedTuple):
    specs: dict[Key, Spec]
    offsets: dict[Key, int]
    metadata: dict[str, str] | None


class File(_sources.Checkpoint):
    """One file. Each array's path is its whole name.

    The library parses and checks the header. The arrays are then plain reads, since
    its own cannot take float8 and count a mapped file as resident memory.
    """

    @functools.cached_property
    def _header(self) -> _Header:
        if _locations.is_remote(self.path):
            raise ValueError(
                f"{self.path} must be on a local or mounted disk. Copy it."
            )
        try:
            # Here, so that programs that never use it need not have it.
            import safetensors
        except ImportError as error:
            raise ImportError(
                "Reading safetensors files needs `pip install safetensors`, which the "
                "`posthoc` extra includes."
            ) from error
        with open(self.path, "rb") as raw:
            start = raw.read(32)
        if start.startswith(b"version https://git-lfs"):
            raise ValueError(
                f"{self.path} is a Git LFS pointer, not the weights. Run `git lfs "
                "pull`."
            )
        try:
            with safetensors.safe_open(self.path, "np") as file:
                found = {name: file.get_slice(name) for name in file.offset_keys()}
                shapes = {k: (v.get_shape(), v.get_dtype()) for k, v in found.items()}
                metadata = file.metadata()
        except safetensors.SafetensorError as error:
            raise self.damaged(
                f"it is cut short, or not safetensors ({error})"
            ) from error
        for name, (_, code) in shapes.items():
            if code not in _DTYPES:
                raise ValueError(
                    f"{name!r} in {self.path} is quantized to {code}, which cannot be "
                    "averaged. Use full-precision checkpoints."
                )
        specs = {
            (k,): Spec(shape, _DTYPES[code]) for k, (shape, code) in shapes.items()
        }
        offsets = _offsets(specs, 8 + int.from_bytes(start[:8], "little"))
        return _Header(specs, offsets, metadata)

    def _read_specs(self) -> Mapping[Key, Spec]:
        return self._header.specs

    def read(self, key: Key, box: Box) -> np.ndarray:
        spec = self.specs[key]
        array = np.empty(_sources.extent(box), spec.dtype)
        with open(self.path, "rb") as file:
            for run in _seek_runs(file, self._header.offsets[key], spec, box, array):
                if file.readinto(run.data) != run.size:
                    raise self.damaged("it was cut short while it was being read")
        return array

    def chunk(self, key: Key) -> tuple[int, ...]:
        return (1,) * self.specs[key].ndim

    def metadata(self) -> dict[str, str]:
        return self._header.metadata or super().metadata()

    def write_like(
        self,
        folder: epath.Path,
        root: str | None,
        specs: Mapping[Key, Spec],
        pieces: Stream,
    ) -> None:
        folder.mkdir()
        write_one(folder / f"model{SUFFIX}", self.metadata(), specs, pieces)


class Layout(NamedTuple):
    """A file to write, and the name that each of its arrays gets."""

    path: epath.Path
    names: Mapping[Key, str]
    metadata: Mapping[str, str]


def _start(layout: Layout, specs: Mapping[Key, Spec]) -> dict[Key, int]:
    """Writes a file's header, and returns where each array goes."""
    # The widest come first, so that each array is aligned.
    order = sorted(layout.names, key=lambda key: -specs[key].dtype.itemsize)
    specs = {key: specs[key] for key in order}
    header: dict[str, object] = {"__metadata__": dict(sorted(layout.metadata.items()))}
    for key, offset in _offsets(specs, 0).items():
        if specs[key].dtype not in _CODES:
            raise ValueError(
                f"safetensors cannot hold {_paths.spell(key)!r}, which is "
                f"{specs[key].dtype}. Write a folder instead."
            )
        header[layout.names[key] or "params"] = {
            "dtype": _CODES[specs[key].dtype],
            "shape": specs[key].shape,
            "data_offsets": [offset, offset + nbytes(specs[key])],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    layout.path.write_bytes(len(text).to_bytes(8, "little") + text)
    return _offsets(specs, 8 + len(text))


def write(layouts: Iterable[Layout], specs: Mapping[Key, Spec], pieces: Stream) -> None:
    """Writes the files, each piece in its place as it comes."""
    places = {
        key: (layout.path, offset)
        for layout in layouts
        for key, offset in _start(layout, specs).items()
    }
    for piece, array in pieces:
        path, offset = places[piece.key]
        with open(path, "r+b") as file:
            file.writelines(
                run.data
                for run in _seek_runs(file, offset, specs[piece.key], piece.box, array)
            )
        del array  # Or it stays alive while the next is computed.
    for path in {path for path, _ in places.values()}:
        with open(path, "r+b") as file:
            os.fsync(file.fileno())  # Before it takes the place of an older output.


def write_one(
    path: epath.Path,
    metadata: Mapping[str, str],
    specs: Mapping[Key, Spec],
    pieces: Stream,
) -> None:
    """Writes one file, with the parts of each path joined by dots."""
    names = {key: name for name, key in _sources.names(specs).items()}
    write([Layout(path, names, metadata)], specs, pieces)
