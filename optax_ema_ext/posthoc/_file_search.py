"""Where a search writes each candidate, for another program to score."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator

from etils import epath

from optax_ema_ext._io import _storage
from optax_ema_ext._io.outputs import _publish


@contextlib.contextmanager
def candidate_path(output: epath.Path | None) -> Iterator[epath.Path]:
    """A path with the name of `output`, in a folder that is removed afterwards."""
    place = output or _storage.locate(tempfile.gettempdir()) / "average"
    folder = place.with_name(f"{place.name}.candidate-{uuid.uuid4().hex[:8]}")
    with _publish.making_parents(folder):
        try:
            yield folder / place.name
        finally:
            _storage.remove(folder)
