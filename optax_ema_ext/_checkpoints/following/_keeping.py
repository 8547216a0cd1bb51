"""Keeps the best candidate of a whole run, through kills and restarts.

A better candidate is first named in best.json, at the path where it was scored. Then
its score goes into the record, which makes it the best, and only then is it moved to
the output. A follower that starts after a kill finishes those steps.
"""

import contextlib
import math
import uuid
from collections.abc import Iterator, Sequence

from etils import epath

from optax_ema_ext._checkpoints import formats
from optax_ema_ext._checkpoints.history import _best
from optax_ema_ext._checkpoints.history._best import Kept, Model
from optax_ema_ext._checkpoints.history._folder import Folder
from optax_ema_ext._checkpoints.outputs import _publish
from optax_ema_ext._checkpoints.outputs._publish import Destination
from optax_ema_ext._checkpoints.search._record import Row
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._util import _messages


def _token() -> str:
    return uuid.uuid4().hex[:8]


def _destination(path: epath.Path, inputs: Sequence[epath.Path] = ()) -> Destination:
    is_file = formats.by_suffix(path) is not None
    return Destination(path, is_file, inputs, {}, overwrite=False)


def check_place(output: epath.Path, run: epath.Path) -> None:
    """Raises if the best model of this run could never be written at `output`."""
    _destination(output, [run]).check_place()


class Keeper:
    """Making this object refuses an output that is not this history's to replace.

    Args:
      folder: The history, whose lease is held.
      output: Where the best model goes.
      mode: Whether the best score is the "min" or the "max".
      rows: The record of scores.

    Attributes:
      beside: The path beside which a search is to write its candidates.
    """

    def __init__(
        self, folder: Folder, output: epath.Path, mode: str, rows: Sequence[Row]
    ) -> None:
        self._folder = folder
        self._output = output
        self._scratch = output.with_name(f"{output.name}.candidate-{_token()}")
        self.beside = self._scratch / output.name
        self._stored = _storage.read_if_there(folder.path / _best.NAME)
        self._kept = Kept(output, mode)
        if self._stored is not None:
            self._kept = _best.decode(self._stored, folder.path)
        kept = self._recovered(self._kept, rows)
        if kept.best and not (kept.mode == mode and _is_in(rows, kept.best)):
            kept = self._without_the_best_of_another_search(kept, kept.best)
        if self._stored is None or kept.output != output:
            self._require_free_output(kept)
            kept = self._without_other_places(kept)
        self._commit(kept._replace(mode=mode, scratch=(*kept.scratch, self._scratch)))
        if kept.output != output:
            self._change_output()
        self.tidy()

    @property
    def best(self) -> Model | None:
        return self._kept.best

    def _recovered(self, kept: Kept, rows: Sequence[Row]) -> Kept:
        """`kept`, brought up to date with the record and with the files on disk.

        A challenger whose score is in the record has won, even if a kill came between.
        """
        challenger = kept.challenger
        if challenger and _is_in(rows, challenger) and challenger.is_intact():
            kept = _promoted(kept)
        return self._located(kept._replace(challenger=None))

    def _located(self, kept: Kept) -> Kept:
        """`kept` with the path at which its best model is now, or else with no best.

        A follower or the user may have moved the model. `kept.output` is the output of
        the last follower, and `self._output` is this follower's.
        """
        best = kept.best
        if best is None:
            return kept
        places = [self._output, best.path, kept.output]
        # `_publish` may have moved it beside the output just before a kill. In a
        # bucket that move is a copy, which may be incomplete.
        if not _storage.is_remote(kept.output):
            places.append(_unique_path(kept.output, best))
        path = next(filter(best.is_at, places), None)
        if path is None:
            _messages.warn(
                f"The best model so far, {best.name} at step {best.step}, was changed "
                f"or removed at {best.path}. The follower keeps the best of the models "
                "that it scores from now on."
            )
            return kept._replace(best=None)
        stale = dict(kept.stale)
        if path != best.path and self._is_in_the_history(best.path):
            stale[best.path] = best.files  # What is left at the old place is ours.
        stale.pop(path, None)  # The best model itself must never be deleted.
        return kept._replace(best=best._replace(path=path), stale=stale)

    def _without_the_best_of_another_search(self, kept: Kept, best: Model) -> Kept:
        """Forgets a best model whose score cannot be compared, and leaves its files.

        It raises if the new best model would replace that one.
        """
        if self._output in (kept.output, best.path):
            raise ValueError(
                f"The best model at {best.path} was chosen with another record or "
                "--mode, so its score cannot be compared. Move it away, or name "
                "another --output."
            )
        scratch = tuple(x for x in kept.scratch if x not in best.path.parents)
        return kept._replace(best=None, scratch=scratch)

    def _require_free_output(self, kept: Kept) -> None:
        """Raises if the output holds anything but this history's best model."""
        is_ours = kept.best and kept.best.path == self._output
        if not is_ours and _best.files_at(self._output):
            raise FileExistsError(
                f"{self._output} exists, and is not the best model of this history. "
                "Move it away, or name another --output."
            )

    def _without_other_places(self, kept: Kept) -> Kept:
        """Forgets what was to be deleted outside the history, once the output changes.

        If this history is a copy, another follower still uses the earlier output.
        """
        stale = {k: x for k, x in kept.stale.items() if self._is_in_the_history(k)}
        scratch = tuple(filter(self._is_in_the_history, kept.scratch))
        return kept._replace(stale=stale, scratch=scratch)

    def _is_in_the_history(self, path: epath.Path) -> bool:
        return self._folder.path in path.parents

    def _change_output(self) -> None:
        """Copies the best model, on its way to a new output.

        The original is deleted later only if it is inside the history.
        """
        best = self.best
        stale = dict(self._kept.stale)
        if best and best.path != self._output:
            copy = self._scratch / "earlier" / self._output.name
            _publish.copy(best.path, copy)
            if self._is_in_the_history(best.path):
                stale[best.path] = best.files
            best = best._replace(path=copy)
        self._commit(self._kept._replace(output=self._output, best=best, stale=stale))

    def _commit(self, kept: Kept) -> None:
        """Stores `kept` in best.json, if the file is as this follower left it."""
        path = self._folder.path / _best.NAME
        data = _best.encode(kept, self._folder.path)
        if data == self._stored:
            self._kept = kept
            return
        self._folder.require_lease()
        if not _storage.swap(path, self._stored, data):
            # A write of ours that seemed to fail may have landed.
            self._stored = _storage.read_if_there(path)
            raise OSError(f"{path} changed while it was being written.")
        self._stored = data
        self._kept = kept

    def refresh(self, rows: Sequence[Row]) -> None:
        """Before a search, catches up with any failure and with the user's changes."""
        self._commit(self._recovered(self._kept, rows))
        self.tidy()

    def is_beaten_by(self, score: float) -> bool:
        """Whether this score is better than the best model's. NaN never is."""
        if self.best is None:
            return not math.isnan(score)
        if self._kept.mode == "min":
            return score < self.best.score
        return score > self.best.score

    @contextlib.contextmanager
    def taking(self, path: epath.Path, row: Row) -> Iterator[None]:
        """Makes the candidate at `path` the best, if the block records its score."""
        challenger = Model(
            path,
            row.step,
            row.name,
            row.score.value,
            row.score.label,
            row.inputs,
            row.step_hash,
            _token(),
            _best.files_at(path),
        )
        self._commit(self._kept._replace(challenger=challenger))
        yield
        self._kept = _promoted(self._kept)  # Also if it cannot be committed yet.
        self._publish()
        self._delete_stale()

    def tidy(self) -> None:
        """Publishes the best and deletes the rest. No search may be running."""
        self._publish()
        self._delete_stale()
        in_use = set()
        for model in (self.best, self._kept.challenger):
            if model:
                in_use |= {model.path, *model.path.parents}
        left = []
        for path in self._kept.scratch:
            if path in in_use or not self._delete(path):
                left.append(path)
        scratch = tuple(dict.fromkeys([*left, self._scratch]))
        self._commit(self._kept._replace(scratch=scratch))

    def _delete(self, path: epath.Path) -> bool:
        """Deletes a path, and returns whether that worked.

        It can fail while a killed follower's evaluation still writes there.
        """
        self._folder.require_lease()
        with contextlib.suppress(OSError):
            _storage.remove(path)
            return True
        return False

    def _publish(self) -> None:
        """Moves the best model to the output, or else beside it under a unique name."""
        self._commit(self._kept)
        best = self.best
        if best is None or best.path == self._output:
            return
        unique = _unique_path(self._output, best)
        if _storage.is_remote(self._output):
            self._copy_to(best, unique)
        elif self._holds_only_ours(self._output):
            self._rename_to(best, self._output)
        elif best.path != unique:
            self._rename_to(best, unique)
            _messages.warn(
                f"{self._output} holds files that the follower did not write, so it is "
                f"not replaced. The new best model is at {unique}."
            )

    def _holds_only_ours(self, path: epath.Path) -> bool:
        """Whether `path` is free, or holds only unchanged files of an earlier best."""
        return _best.files_at(path).items() <= self._kept.stale.get(path, {}).items()

    def _rename_to(self, best: Model, target: epath.Path) -> None:
        """Moves the best model on a disk, and deletes the earlier one at `target`."""
        self._folder.require_lease()
        self._scratch.mkdir(parents=True, exist_ok=True)
        _publish.move_in(best.path, target, self._scratch / f"replaced-{_token()}")
        stale = {k: x for k, x in self._kept.stale.items() if k != target}
        self._commit(self._kept._replace(best=best._replace(path=target), stale=stale))

    def _copy_to(self, best: Model, target: epath.Path) -> None:
        """Copies the best model within a bucket, and marks the original as stale."""
        if best.path == target:
            return
        others = tuple(x for x in self._kept.scratch if x != target)
        self._commit(self._kept._replace(scratch=(*others, target)))
        _storage.remove(target)  # A killed follower may have begun this copy.
        with _destination(target).publishing() as place:
            _publish.copy(best.path, place)
        stale = {**self._kept.stale, best.path: best.files}
        best = best._replace(path=target)
        self._commit(self._kept._replace(best=best, stale=stale, scratch=others))

    def _delete_stale(self) -> None:
        """Deletes the earlier best models, unless they hold other people's files.

        The model at the output is not deleted here, since `_publish` replaces it.
        """
        if self.best is None:
            return
        left = {}
        for path, files in self._kept.stale.items():
            if path == self._output:
                left[path] = files
            elif not self._holds_only_ours(path):
                _messages.warn(
                    f"{path} is no longer the best model. It stays, since it holds "
                    "files that the follower did not write."
                )
            elif not self._delete(path):
                left[path] = files
        self._commit(self._kept._replace(stale=left))


def _is_in(rows: Sequence[Row], model: Model) -> bool:
    """Whether the record has this model's score."""
    return any(x.inputs == model.inputs and x.score.value == model.score for x in rows)


def _promoted(kept: Kept) -> Kept:
    """`kept` with the challenger as its best, and the old best marked as stale."""
    stale = dict(kept.stale)
    if kept.best:
        stale[kept.best.path] = kept.best.files
    return kept._replace(best=kept.challenger, challenger=None, stale=stale)


def _unique_path(output: epath.Path, model: Model) -> epath.Path:
    """A path beside the output that only this model has, as "best-400-1a2b3c4d"."""
    suffix = output.suffix if formats.by_suffix(output) else ""
    stem = output.name.removesuffix(suffix)
    return output.with_name(f"{stem}-{model.step}-{model.token}{suffix}")
