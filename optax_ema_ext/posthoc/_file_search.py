"""The command's search, which writes each candidate for another program to score."""

import contextlib
import dataclasses
import tempfile
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from optax_ema_ext._io import _storage
from optax_ema_ext._io._storage import Location
from optax_ema_ext._io.engine._executor import NotFinite, Progress
from optax_ema_ext._io.outputs import _publish
from optax_ema_ext.posthoc import _exporting, _fitting, _search
from optax_ema_ext.posthoc._exporting import Form
from optax_ema_ext.posthoc._search import Search
from optax_ema_ext.posthoc._series._types import Series
from optax_ema_ext.posthoc._solver import Fit


def search(
    series: Series,
    evaluate: Callable[[str, Location], float],
    output: Location | None,
    form: Form,
    *,
    mode: str,
    budget: int,
    progress: Progress | None,
) -> Search:
    """Like `Run.search`, but `evaluate` gets a written average's name and path.

    Candidates are written beside `output`. The output itself is only checked.
    """
    series = dataclasses.replace(series, is_searched=True)
    path = None if output is None else _exporting.locate(output)
    if path:  # A bad output fails now, and not after hours of evaluation.
        job = _exporting.prepare(series, _fitting.fit(series, last=1), form)
        job.output(path, form.overwrite).check()

    def score(fit: Fit) -> float | NotFinite:
        with _candidate_path(path) as candidate:
            try:
                _exporting.export(series, fit, candidate, form, progress)
            except NotFinite as error:
                return error
            return evaluate(fit._target, candidate)

    return _search.search(
        series, lambda fits: map(score, fits), mode=mode, fits=None, budget=budget
    )


@contextlib.contextmanager
def _candidate_path(output: epath.Path | None) -> Iterator[epath.Path]:
    """A path with the name of `output`, in a folder that is removed afterwards."""
    place = output or _storage.locate(tempfile.gettempdir()) / "average"
    folder = place.with_name(f"{place.name}.candidate-{uuid.uuid4().hex[:8]}")
    with _publish.making_parents(folder):
        try:
            yield folder / place.name
        finally:
            _storage.remove(folder)
