"""Shows a follower's scores in TensorBoard. It needs tensorboardX, an extra."""

import functools
import pathlib
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from etils import epath

from optax_ema_ext._checkpoints.search import _lines, _record
from optax_ema_ext._checkpoints.search._record import Row, StepScores
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._storage import Location

_WINDOW = "window (checkpoints)"


class _Scalar(NamedTuple):
    step: int
    tag: str
    value: str  # As text, so that NaN equals itself.


class Board:
    """Two of TensorBoard's runs, "live" and "average", which share their charts.

    Args:
      location: The folder of logs. Other programs may write there too.
      history: The history's folder. A hash of it marks the files that are ours.
    """

    def __init__(self, location: Location, history: epath.Path) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ImportError(
                "--tensorboard needs tensorboardX. Run `pip install tensorboardX`, or "
                "install this package with its `tensorboard` extra."
            ) from error
        folder = _storage.locate(location)
        entry = _storage.look_up(folder)
        if entry and not entry.is_dir:
            raise ValueError(f"--tensorboard needs a folder, and {folder} is a file.")
        mark = f".optax-ema-{_record.digest(str(history))}"
        self._live = _Events(folder / "live", mark)
        self._average = _Events(folder / "average", mark)

    def show(self, curve: Mapping[int, StepScores]) -> None:
        """Shows the scores of each step, and the best average's window."""
        live = []
        average = []
        for step, scores in curve.items():
            if scores.live:
                live += _scalars(scores.live)
            average += _scalars(scores.best)
            target, _, window = scores.best.name.partition("=")
            if target == "last":
                average.append(_Scalar(step, _WINDOW, window))
        self._live.show(live)
        self._average.show(average)


def _scalars(row: Row) -> list[_Scalar]:
    numbers = {**row.score.others, row.score.label: row.score.value}
    return [_Scalar(row.step, tag, repr(x)) for tag, x in sorted(numbers.items())]


class _Events:
    """The event files of one of TensorBoard's runs."""

    def __init__(self, folder: epath.Path, mark: str) -> None:
        self._folder = folder
        self._mark = mark
        self._shown: Sequence[_Scalar] | None = None  # None if that is not known.
        self._file = folder
        self._size = 0

    def show(self, scalars: Sequence[_Scalar]) -> None:
        """Adds the new points. If earlier ones have changed, it writes all again."""
        shown = self._shown
        self._shown = None  # In case that a write fails.
        if shown is None or scalars[: len(shown)] != shown:
            self._rewrite(scalars)
        elif len(scalars) > len(shown):
            if _storage.is_remote(self._folder) and self._size >= _lines.PART_SIZE:
                self._start_a_file()  # A bucket replaces a whole file to add to it.
            self._append(_encoded(scalars[len(shown) :], is_restart=False))
        self._shown = scalars

    def _rewrite(self, scalars: Sequence[_Scalar]) -> None:
        """Writes all the points to a new file, and clears our earlier files."""
        files = _storage.listing(self._folder)
        earlier = [x for name, x in files.items() if name.endswith(self._mark)]
        self._start_a_file()
        self._append(_encoded(scalars, is_restart=True))
        # TensorBoard's Python reader stalls if the file that it is at disappears.
        for file in earlier:
            if file.size:
                _storage.write(file.path, b"")
            else:
                _storage.remove(file.path)

    def _start_a_file(self) -> None:
        self._file = self._folder / f"events.out.tfevents.{time.time_ns()}{self._mark}"
        self._size = 0

    def _append(self, data: bytes) -> None:
        _storage.append(self._file, data)
        self._size += len(data)


def _encoded(scalars: Sequence[_Scalar], is_restart: bool) -> bytes:
    """The points as the bytes of an event file.

    With `is_restart`, they first make a running TensorBoard forget what it has read.
    """
    from tensorboardX.proto import event_pb2
    from tensorboardX.record_writer import RecordWriter

    event = functools.partial(event_pb2.Event, wall_time=time.time())  # pyright: ignore[reportAttributeAccessIssue]
    events = []
    if is_restart:
        events.append(event(file_version="brain.Event:2"))
        events.append(event(step=0, session_log={"status": "START"}))
    for step, tag, value in scalars:
        summary = {"value": [{"tag": tag, "simple_value": float(value)}]}
        events.append(event(step=step, summary=summary))
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "events")
        writer = RecordWriter(str(path))
        for message in events:
            writer.write(message.SerializeToString())
        writer.close()
        return path.read_bytes()
