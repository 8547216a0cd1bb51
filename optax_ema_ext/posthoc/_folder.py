"""The snapshot folder: its names, its records, and which snapshots count.

Nothing in a folder is ever moved or deleted. Each snapshot lists the earlier ones
that it continues, and the run is the newest snapshot with those. So a resumed run
sets snapshots aside atomically, on any file system, just by not listing them.
"""

import ctypes
import dataclasses
import os
import platform
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from optax_ema_ext._tree import _paths
from optax_ema_ext.posthoc import _tracker

FORMAT = 1
_NAME = re.compile(r"snapshot_(\d+)_step_\d+")


@dataclasses.dataclass(frozen=True)
class Record:
    """Describes a snapshot, as JSON inside it. The fields are the stored format."""

    run: str  # A random identifier, the same throughout a folder.
    origin: int  # The checksum of the starting weights.
    sigma_rels: list[float]
    every: int
    paths: list[list[str]]  # Each item of the snapshot is a list in this order.
    shapes: list[list[int]]
    step: int
    serial: int  # Counts the saves to this folder.
    earlier: list[str]  # The names of the snapshots that this one continues.
    checksums: dict[str, int]  # By item.
    lag: float  # Squared distance from the narrowest average to the live weights.
    rounding: float  # Expected squared error of an item, from its dtype.
    format: int = FORMAT

    @property
    def name(self) -> str:
        return f"snapshot_{self.serial:04}_step_{self.step}"

    @property
    def items(self) -> list[str]:
        return [*map(_tracker.name_of, self.sigma_rels), "live"]


def locate(directory: str | os.PathLike[str]) -> epath.Path:
    return epath.Path(directory).expanduser().resolve()


def is_snapshot(path: epath.Path) -> bool:
    return bool(_NAME.fullmatch(path.name)) and path.is_dir()


def difference(a: Record, b: Record) -> str | None:
    """Why two snapshots cannot be of one run, if they cannot."""
    for field in ("sigma_rels", "every"):
        if getattr(a, field) != getattr(b, field):
            return f"{field} is {getattr(a, field)} against {getattr(b, field)}"
    ours, theirs = (
        {_paths.spell(p): tuple(s) for p, s in zip(x.paths, x.shapes, strict=True)}
        for x in (a, b)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            return (
                f"the shape of {path!r} is {ours.get(path)} against {theirs.get(path)}"
            )
    if a.origin != b.origin:
        return "they started from different weights"
    return None if a.run == b.run else "they were saved to different folders"


def _damaged(path: epath.Path, cause: str) -> ValueError:
    return ValueError(
        f"The snapshot {path} is damaged: {cause}. Restore it from a copy, or move it "
        "out of the folder; the others work without it."
    )


def _read_record(path: epath.Path) -> Record:
    try:
        fields = dict(ocp.JsonCheckpointHandler().restore(path / "record"))
        if fields["format"] <= FORMAT:
            return Record(**fields)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise _damaged(path, "its record cannot be read") from error
    raise ValueError(
        f"The snapshot {path} has format {fields['format']}, and this release reads "
        f"up to {FORMAT}. Upgrade optax_ema_ext."
    )


def scan(folder: epath.Path) -> list[Record]:
    """The records of the finished snapshots in `folder`, in the order of saving."""
    records = []
    for path in sorted(folder.iterdir()):
        if is_snapshot(path) and ocp.path.step.is_path_finalized(path):
            records.append(record := _read_record(path))
            if cause := difference(record, records[0]):
                raise ValueError(
                    f"{folder} mixes two runs, in {path.name} and {records[0].name}: "
                    f"{cause}. Keep each run in a folder of its own."
                )
            if record.name != path.name:
                raise _damaged(path, f"it was saved under the name {record.name}")
    return sorted(records, key=lambda record: record.serial)


def current(records: Sequence[Record]) -> list[Record]:
    """Those of `records` that are not set aside, by step."""
    if not records:
        return []
    return [x for x in records if x.name in records[-1].earlier] + [records[-1]]


def save_args(record: Record, items: Mapping[str, list[Any]]) -> ocp.args.Composite:
    arrays = {name: ocp.args.PyTreeSave(item) for name, item in items.items()}
    fields = dataclasses.asdict(record)
    return ocp.args.Composite(record=ocp.args.JsonSave(fields), **arrays)


def read_item(folder: epath.Path, record: Record, item: str) -> list[np.ndarray]:
    """One copy of the weights, in host memory, checked against its checksum."""
    if platform.libc_ver()[0] == "glibc":
        # It keeps what each of TensorStore's threads has freed: a copy for each read.
        ctypes.CDLL(None).malloc_trim(0)
    path = folder / record.name
    wanted = [ocp.RestoreArgs(restore_type=np.ndarray) for _ in record.paths]
    args = ocp.args.Composite(**{item: ocp.args.PyTreeRestore(restore_args=wanted)})
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            arrays = [np.asarray(x) for x in checkpointer.restore(path, args)[item]]
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise _damaged(path, f"{item} cannot be read") from error
    words = (x.reshape(-1).view(f"u{min(x.itemsize, 4)}") for x in arrays)
    if (
        sum(int(x.sum(dtype=np.uint32)) for x in words) % 2**32
        != record.checksums[item]
    ):
        raise _damaged(path, f"{item} does not match its checksum")
    return arrays
