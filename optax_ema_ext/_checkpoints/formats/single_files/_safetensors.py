"""safetensors: the length of a JSON header, the header, and the arrays end to end.

The library's own reader takes only local files, has no float8, and maps the whole file
into memory, so the header is parsed here.
"""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from etils import epath

from optax_ema_ext._checkpoints.formats.single_files import _file, _raw
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import PROVENANCE, Contents
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._util._keys import Key, Tree

_METADATA = "__metadata__"
_LONGEST_HEADER = 10**8  # The format's own limit.
_LENGTH_BYTES = 8  # The header's length takes the first bytes of the file.
_ALIGNMENT = 8  # The arrays begin at a multiple of this many bytes.
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "C64": np.dtype(np.complex64),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
if hasattr(ml_dtypes, "float8_e8m0fnu"):  # openpi's release of ml_dtypes lacks it.
    _DTYPES["F8_E8M0"] = np.dtype(ml_dtypes.float8_e8m0fnu)
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Safetensors(_file.SingleFile):
    """One file. Each array's path is its whole name."""

    SUFFIX = ".safetensors"

    @staticmethod
    def _starts_like_one(head: bytes) -> bool:
        """Whether the file starts with a length below 2**32, and a JSON object."""
        return head[4:9] == b"\0\0\0\0{"

    @once
    def _header(self) -> tuple[dict[str, Any], int]:
        """The header, and where the arrays begin."""
        with self.reading("its header"):
            head = self.entry.head(32)
            if head.startswith(b"version https://git-lfs"):
                raise Unreadable(
                    self.path,
                    "is a Git LFS pointer, not the weights. Run `git lfs pull`.",
                )
            size = int.from_bytes(head[:_LENGTH_BYTES], "little")
            if size > min(_LONGEST_HEADER, self.entry.size - _LENGTH_BYTES):
                raise self.damaged("it is cut short, or is not a safetensors file")
            header = json.loads(self.entry.read(_LENGTH_BYTES, size)().tobytes())
        self.expect(header, dict, "its header")
        self.expect(header.get(_METADATA) or {}, {str: str}, "its header")
        return header, _LENGTH_BYTES + size

    def _read_tree(self) -> Tree:
        header, start = self._header
        names = header.keys() - {_METADATA}
        form = {"dtype": str, "shape": [int], "data_offsets": [int]}
        self.expect([header[name] for name in names], [form], "its header")
        tree = {}
        end = 0
        for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
            row = header[name]
            code = row["dtype"]
            if code not in _DTYPES:
                raise Unreadable(
                    self.path,
                    f"holds {name!r} quantized to {code}, which cannot be averaged. "
                    "Use full-precision checkpoints.",
                )
            spec = Spec(tuple(row["shape"]), _DTYPES[code])
            offset = end
            end += spec.nbytes
            has_negative_length = any(length < 0 for length in spec.shape)
            if row["data_offsets"] != [offset, end] or has_negative_length:
                raise self.damaged(f"its header has the wrong place for {name!r}")
            tree[name] = Stored((name,), _raw.Array(self.entry, start + offset, spec))
        if start + end != self.entry.size:
            raise self.damaged("it is cut short, or longer than its header says")
        return tree

    def header(self) -> Mapping[str, str]:
        header, _ = self._header
        return header.get(_METADATA) or super().header()

    def settings(self) -> Mapping[str, Any]:
        """The header's metadata, where diffusers and kohya describe a LoRA.

        diffusers keeps the LoRA's config there, and kohya its scale.
        """
        settings = {}
        for name, text in self.header().items():
            settings[name] = text
            with contextlib.suppress(ValueError):  # A text that is not JSON stays text.
                settings[name] = json.loads(text)
        settings.pop(PROVENANCE, None)
        return {"the header": settings}

    def provenance(self) -> Any:
        with self.reading("its header"):
            return json.loads(self.header().get(PROVENANCE, "null"))

    @staticmethod
    def create(path: epath.Path, contents: Contents, template: Checkpoint) -> "_Sink":
        _file.warn_of_texts(contents, "safetensors")
        metadata = {**template.header(), PROVENANCE: json.dumps(contents.provenance)}
        return _Sink(path, contents, dict(sorted(metadata.items())))


def _encode_header(
    specs: Mapping[Key, Spec], names: Mapping[Key, str], metadata: Mapping[str, str]
) -> bytes:
    """The bytes that come before the arrays: a length, and the padded JSON header."""
    header: dict[str, object] = {_METADATA: metadata}
    for key, offset in _raw.offsets(specs).items():
        spec = specs[key]
        if spec.dtype not in _CODES or names[key] == _METADATA:
            raise ValueError(
                f"safetensors cannot hold {spec.dtype} under the name "
                f"{names[key]!r}. Write a folder instead."
            )
        header[names[key]] = {
            "dtype": _CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    padding = -len(text) % _ALIGNMENT
    text += b" " * padding
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


class _Sink(_raw.Writer):
    def __init__(
        self, path: epath.Path, contents: Contents, metadata: Mapping[str, str]
    ) -> None:
        names = contents.names(".")
        # The widest dtypes come first, so that each array is aligned.
        by_width = sorted(contents.specs.items(), key=lambda x: -x[1].dtype.itemsize)
        specs = dict(by_width)
        header = _encode_header(specs, names, metadata)
        self._draft = _raw.Draft(path)
        super().__init__(self._draft.local, specs, header)

    def commit(self) -> None:
        self.close()
        self._draft.finish()
