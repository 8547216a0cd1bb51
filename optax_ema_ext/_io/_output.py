"""An output appears whole or not at all, and never at the cost of an input."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator

import jax
from etils import epath

from optax_ema_ext._io import _hugging_face, _locations, _safetensors


def _is_replaceable(output: epath.Path, inputs: list[epath.Path]) -> bool:
    """Whether `output` is one checkpoint, with nothing else that would go with it."""
    if not output.is_dir():
        return output.suffix == _safetensors.SUFFIX
    if any((output / name).exists() for name in ("_METADATA", "_CHECKPOINT_METADATA")):
        return True
    return _hugging_face.holds_only_a_model(output, inputs)


def check(
    output: epath.Path, inputs: Iterable[_locations.Location], overwrite: bool
) -> None:
    """Raises unless it is safe to write `output`."""
    if jax.process_index() != 0:
        raise ValueError(
            "One process writes an output: call this under `if jax.process_index() == "
            "0`."
        )
    is_file, remote = output.suffix == _safetensors.SUFFIX, _locations.is_remote(output)
    if remote and (is_file or output.exists()):
        raise ValueError(
            f"{output} is remote, so it must be a new Orbax folder. Choose another "
            "output, or write to a local disk and copy it."
        )
    paths = list(map(_locations.locate, inputs))
    taken = output.exists() and (not output.is_dir() or any(output.iterdir()))
    if taken and not _is_replaceable(output, paths):
        raise ValueError(
            f"{output} exists and is not a checkpoint, or holds other things too. "
            "Choose another output."
        )
    for path in paths:
        if output == path or path in output.parents or output in path.parents:
            raise ValueError(
                f"The output {output} overlaps the input {path}, and inputs are only "
                "ever read. Choose another output."
            )
    if taken and not overwrite:
        raise FileExistsError(
            f"{output} exists. Pass --overwrite, or overwrite=True, to replace it."
        )


def _remove(path: epath.Path) -> None:
    path.rmtree() if path.is_dir() else path.unlink(missing_ok=True)


@contextlib.contextmanager
def replacing(output: epath.Path) -> Iterator[epath.Path]:
    """Gives a path to write to, which becomes `output` if the block succeeds."""
    if _locations.is_remote(output):  # A bucket cannot rename; Orbax marks it finished.
        yield output
        return
    work = output.with_name(f"{output.name}.unfinished-{uuid.uuid4().hex[:8]}")
    old = work.with_name(work.name.replace(".unfinished-", ".replaced-"))
    created = [x for x in work.parents if not x.exists()]
    work.mkdir(parents=True)
    try:
        yield work / output.name
        if output.is_dir():  # One rename cannot replace a folder.
            os.rename(output, old)
        os.replace(work / output.name, output)
    finally:
        if old.exists() and not output.exists():
            os.rename(old, output)
        _remove(old)
        _remove(work)
        for folder in created if not output.exists() else ():
            with contextlib.suppress(OSError):
                os.rmdir(folder)
