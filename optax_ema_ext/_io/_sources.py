"""What every format gives: the shapes of its arrays, and any part of one on request."""

import abc
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from optax_ema_ext._tree._paths import Key

Spec = jax.ShapeDtypeStruct
Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis.


class Piece(NamedTuple):
    """A part of the leaf at `key`, and the shard of the result that it lies in."""

    key: Key
    box: Box
    shard: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.box)


Stream = Iterable[tuple[Piece, np.ndarray]]


def whole(shape: Iterable[int]) -> Box:
    return tuple((0, size) for size in shape)


def extent(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def dotted(key: Key) -> str:
    """A path as Orbax and safetensors both name it."""
    return ".".join(key)


def names(keys: Iterable[Key]) -> dict[str, Key]:
    """Each path by its `dotted` name. It is an error if two share one."""
    found: dict[str, Key] = {}
    for key in keys:
        if found.setdefault(dotted(key), key) != key:
            raise ValueError(
                f"Two weights would be stored under the one name {dotted(key)!r}. Use "
                "Run.reconstruct from Python."
            )
    return found


def may_be_prng_key(spec: Spec) -> bool:
    return spec.dtype == np.uint32 and spec.shape[-1:] in ((2,), (4,))


def word_sum(array: np.ndarray) -> int:
    """The sum of the array's words modulo 2**32: the same however it is cut up."""
    words = array.reshape(-1).view(f"u{min(array.itemsize, 4)}")
    return int(words.sum(dtype=np.uint32))


class Source(abc.ABC):
    """Arrays by path. Making one reads nothing, and threads may share it."""

    def __init__(self, path: epath.Path) -> None:
        self.path = path

    @functools.cached_property
    def specs(self) -> Mapping[Key, Spec]:
        """The shape and dtype of each array."""
        return self._read_specs()

    @abc.abstractmethod
    def _read_specs(self) -> Mapping[Key, Spec]: ...

    @abc.abstractmethod
    def read(self, key: Key, box: Box) -> np.ndarray:
        """A part of an array, contiguous and in host memory."""

    @abc.abstractmethod
    def chunk(self, key: Key) -> tuple[int, ...]:
        """The shape of the smallest part of an array that can be read alone."""

    def keys(self) -> Collection[Key]:
        return self.specs.keys()

    def checksum(self) -> int | None:
        """What the `word_sum` of all the arrays must be, if the format records it."""
        return None

    def damaged(self, cause: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} is damaged: {cause}. Restore it from a copy, "
            "or leave it out."
        )


class Selection(Source):
    """Some arrays of another source, under new paths.

    Attributes:
      source: That source.
      stored: Maps each new path to the path in that source.
    """

    def __init__(self, source: Source, stored: Mapping[Key, Key]) -> None:
        super().__init__(source.path)
        self.source, self.stored = source, stored

    def _read_specs(self) -> Mapping[Key, Spec]:
        return {key: self.source.specs[old] for key, old in self.stored.items()}

    def read(self, key: Key, box: Box) -> np.ndarray:
        return self.source.read(self.stored[key], box)

    def chunk(self, key: Key) -> tuple[int, ...]:
        return self.source.chunk(self.stored[key])

    def keys(self) -> Collection[Key]:
        return self.stored.keys()

    def checksum(self) -> int | None:
        total = self.source.checksum()
        if total is not None:  # It covers every array, so the others must be read too.
            for key in set(self.source.keys()) - set(self.stored.values()):
                box = whole(self.source.specs[key].shape)
                total -= word_sum(self.source.read(key, box))
        return total

    def damaged(self, cause: str) -> ValueError:
        return self.source.damaged(cause)


class Checkpoint(Source):
    """A source that can also write a folder in its own format."""

    writes_remotely = False

    def texts(self) -> dict[Key, str]:
        """The leaves that are strings."""
        return {}

    def metadata(self) -> dict[str, str]:
        """What a safetensors file of these weights has in its header."""
        return {"format": "pt"}  # Hugging Face's loaders look for it.

    def files(self) -> list[epath.Path]:
        """What an output must keep clear of."""
        return [self.path]

    @abc.abstractmethod
    def write_like(
        self,
        folder: epath.Path,
        root: str | None,
        specs: Mapping[Key, Spec],
        pieces: Stream,
    ) -> None:
        """Writes what is under `root` to `folder`, with other arrays in its place."""
