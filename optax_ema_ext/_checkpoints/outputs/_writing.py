"""Writes the result of a plan as a checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Collection
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints import _installation, formats
from optax_ema_ext._checkpoints.engine import _executor, _tasks
from optax_ema_ext._checkpoints.engine._executor import Progress
from optax_ema_ext._checkpoints.engine._plan import Plan
from optax_ema_ext._checkpoints.formats.single_files._file import SingleFile
from optax_ema_ext._checkpoints.outputs import _provenance, _replacing
from optax_ema_ext._checkpoints.outputs._publish import Destination
from optax_ema_ext._checkpoints.storage import _concurrency, _storage
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint, Unreadable
from optax_ema_ext._checkpoints.stored._contents import Contents, Fate, FileKind, Sink


def destination(
    plan: Plan,
    contents: Contents,
    path: epath.Path,
    inputs: Collection[epath.Path],
    overwrite: bool,
) -> Destination:
    """Where an output goes, and what it copies there. The last input is its template.

    `inputs` are the paths that the user gave, which the output must not overlap.
    """
    _installation.check_writing()
    template, used = plan.inputs[-1].checkpoint, {x.checkpoint for x in plan.inputs}
    component, files = template.component(contents), {}
    start = len(component)
    for name, fate in template.fates(contents).items():
        if fate is Fate.WRITTEN:
            files[name[start:]] = None
        elif fate is Fate.COPIED:
            entry = template.files[name].entry
            inner = {f"/{k}": x for k, x in entry.files().items()}
            for ending, file in (inner if entry.is_dir else {"": entry}).items():
                files[name[start:] + ending] = file
    run = template.path.parent
    if contents.drop_in:
        notes = template.run_files(Entry(run, True) if run in inputs else None)
        files |= {f"../{name}": file for name, file in notes.items()}
    # An input's files may be links that lead anywhere.
    entries = [x for checkpoint in used for x in checkpoint.entry.listed()]
    linked = [x.path for x in entries if os.path.islink(x.path)]
    inputs = [*inputs, *(x.entry.path for x in used), *linked]
    return Destination(path, contents.is_file, inputs, files, overwrite)


def write(
    plan: Plan, contents: Contents, output: Destination, progress: Progress | None
) -> None:
    """Every process of the team writes its part, and process 0 publishes the whole."""
    team, template = contents.team, plan.inputs[-1].checkpoint
    if team.count > 1 and (output.is_file or isinstance(template, SingleFile)):
        alone = dataclasses.replace(contents, team=team.alone())
        team.first(lambda: write(plan, alone, output, progress))
        return
    with contextlib.ExitStack() as publishing:

        def start() -> tuple[str, dict[str, Any]]:
            work = publishing.enter_context(output.publishing())
            provenance = dict(contents.provenance)
            if contents.drop_in:
                provenance["drop_in"] = _provenance.file_name(template.path)
            if not output.is_file:
                with template.reading("a file to copy"):
                    provenance["files"] = _recorded(output, template, contents)
            return str(work), provenance

        work, provenance = team.first(start)
        made = dataclasses.replace(contents, provenance=provenance)
        _fill(epath.Path(work), plan, made, output, progress)
        team.first(publishing.close)


def _fill(
    work: epath.Path,
    plan: Plan,
    contents: Contents,
    output: Destination,
    progress: Progress | None,
) -> None:
    team, template = contents.team, plan.inputs[-1].checkpoint
    place = work / contents.provenance.get("drop_in", "")
    copies = {
        name: file for name, file in output.files.items() if file or name[:3] == "../"
    }

    def open_sink() -> Sink:
        if team.index:
            output.check_shared(work)
        if kind := formats.by_suffix(output.path):
            return kind.create(place, contents, template)
        return template.sink(place, contents)

    def copy(name: str) -> None:
        team.check()
        path = work / name[3:] if name.startswith("../") else place / name
        file.copy_to(path) if (file := copies[name]) else _storage.write(path, b"")

    def finish() -> None:
        sizes = {name: file.size if file else 0 for name, file in copies.items()}
        with template.reading("a file to copy"):
            _concurrency.each(copy, team.share(sizes), 4)
            sink.finish()
        template.verify()  # The copies were read after the engine's own check.

    def commit() -> None:
        sink.commit()
        _reopen(place, contents, output.path)
        team.check()

    sink = team.each(open_sink)
    shards = team.each(lambda: _tasks.share(plan, sink.chunks, team))
    failed = _executor.execute(
        plan, [sink], shards=shards, team=team, progress=progress
    )
    if failed:
        raise failed[0]
    team.each(finish)
    team.first(commit)


def _recorded(
    output: Destination, template: Checkpoint, contents: Contents
) -> dict[str, str | None]:
    """The output's files for its provenance, so that --overwrite knows them later."""
    component = template.component(contents)
    sources = dict(output.files)
    of_the_store = formats.storage_files(sources)
    for name in sources:
        original = template.files.get(component + name)
        if original and original.kind is not FileKind.STORE:
            sources[name] = original.entry  # A config may get another dtype.
            of_the_store.discard(name)

    def mark(name: str) -> str | None:
        file = sources[name]
        return file and _replacing.fingerprint(file)

    names = sorted(sources.keys() - of_the_store)
    return dict(zip(names, _concurrency.each(mark, names, 4), strict=True))


def _reopen(place: epath.Path, contents: Contents, path: epath.Path) -> None:
    """Checks that what was written opens, before it replaces anything."""
    cause = "it holds other arrays than were written."
    try:
        written = formats.identify(_storage.look_up(place) or Entry(place, False))
        found = written.view(written.leaves).specs.values()
        if sorted(map(repr, found)) == sorted(map(repr, contents.specs.values())):
            return
    except Unreadable as error:
        cause = f"it {error.problem}"
    raise ValueError(f"{path} was not written, because it would not open: {cause}")
