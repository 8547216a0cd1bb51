"""Writes the result of a plan as a checkpoint."""

import dataclasses
import os
from collections.abc import Collection, Mapping

from etils import epath

from optax_ema_ext._io import _concurrency, _storage, formats
from optax_ema_ext._io._checkpoint import Checkpoint, Contents, Unreadable
from optax_ema_ext._io._concurrency import once
from optax_ema_ext._io._storage import Entry
from optax_ema_ext._io.engine import _executor
from optax_ema_ext._io.engine._plan import Plan
from optax_ema_ext._io.outputs import _provenance, _publish


@dataclasses.dataclass(frozen=True)
class Export:
    """One output to write.

    Attributes:
      plan: Computes its arrays.
      template: The input that it is modelled on.
      contents: What it holds.
      inputs: The paths that it must keep clear of, beside the plan's own.
    """

    plan: Plan
    template: Checkpoint
    contents: Contents
    inputs: Collection[epath.Path]

    def _files(self, path: epath.Path) -> Mapping[str, Entry | None]:
        if not formats.by_suffix(path):
            return self.template.companions(self.contents)
        if self.contents.drop_in:
            raise ValueError(
                f"A drop-in output is a folder, as the run is, and {path.name} names a "
                "file. Leave out the suffix, or --drop_in."
            )
        return {}

    @once
    def _run_files(self) -> Mapping[str, Entry]:
        if not self.contents.drop_in:
            return {}
        folder = self.template.path.parent
        return self.template.run_files(
            Entry(folder, True) if folder in self.inputs else None
        )

    def output(self, path: epath.Path, overwrite: bool) -> _publish.Output:
        used = {view.checkpoint for view in self.plan.inputs}
        # An input's files may be links that lead anywhere.
        entries = [x for checkpoint in used for x in checkpoint.entry.listed()]
        linked = [x.path for x in entries if os.path.islink(x.path)]
        inputs = [*self.inputs, *(x.entry.path for x in used), *linked]
        is_file = formats.by_suffix(path) is not None
        files, notes = self._files(path), self._run_files
        return _publish.Output(path, is_file, inputs, files, notes, overwrite)

    def write(
        self, path: epath.Path, overwrite: bool, progress: _executor.Progress | None
    ) -> None:
        template, contents, files = self.template, self.contents, self._files(path)
        with self.output(path, overwrite).publishing() as work:
            place, copies = work, {}
            if contents.drop_in:
                name = _provenance.file_name(template.path)
                provenance = {**contents.provenance, "drop_in": name}
                contents = dataclasses.replace(contents, provenance=provenance)
                place = work / name
                copies = {work / k: x for k, x in self._run_files.items()}
            copies |= {place / name: file for name, file in files.items() if file}
            if kind := formats.by_suffix(path):
                sink = kind.create(place, contents, template)
            else:
                sink = template.sink(place, contents)
            memory = 2 * contents.memory
            for error in _executor.execute(
                self.plan, [sink], memory=memory, progress=progress
            ).values():
                raise error
            with template.reading("a file to copy"):
                _concurrency.each(lambda x: x[1].copy_to(x[0]), copies.items(), 4)
                sink.commit()
            template.verify()  # The copies were read after the engine's own check.
            self._reopen(place, path)

    def _reopen(self, place: epath.Path, path: epath.Path) -> None:
        """Checks that what was written opens, before it replaces anything."""
        cause = "it holds other arrays than were written."
        try:
            written = formats.identify(_storage.look_up(place) or Entry(place, False))
            found = written.view(written.leaves).specs.values()
            if sorted(map(repr, found)) == sorted(
                map(repr, self.contents.specs.values())
            ):
                return
        except Unreadable as error:
            cause = f"it {error.problem}"
        raise ValueError(f"{path} was not written, because it would not open: {cause}")
