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

_FILE_THREADS = 4  # How many side files are copied or hashed at once.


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
    template = plan.inputs[-1].checkpoint
    files = _checkpoint_files(template, contents)
    if contents.drop_in:
        run = template.path.parent
        named_run = Entry(run, is_dir=True) if run in inputs else None
        for name, file in template.run_files(named_run).items():
            files[f"../{name}"] = file
    protected = [*inputs, *_paths_read(plan)]
    return Destination(path, contents.is_file, protected, files, overwrite)


def _checkpoint_files(
    template: Checkpoint, contents: Contents
) -> dict[str, Entry | None]:
    """The new checkpoint's files, each with its source, or None if it is written."""
    component = template.component(contents)
    files = {}
    for name, fate in template.fates(contents).items():
        new_name = name[len(component) :]
        if fate is Fate.WRITTEN:
            files[new_name] = None
        elif fate is Fate.COPIED:
            entry = template.files[name].entry
            if entry.is_dir:
                for inner_name, file in entry.files().items():
                    files[f"{new_name}/{inner_name}"] = file
            else:
                files[new_name] = entry
    return files


def _paths_read(plan: Plan) -> list[epath.Path]:
    """A plan's checkpoints, and the links in them, which may lead anywhere."""
    checkpoints = {view.checkpoint for view in plan.inputs}
    paths = [checkpoint.entry.path for checkpoint in checkpoints]
    for checkpoint in checkpoints:
        paths += [x.path for x in checkpoint.entry.listed() if os.path.islink(x.path)]
    return paths


def write(
    plan: Plan, contents: Contents, output: Destination, progress: Progress | None
) -> None:
    """Every process of the team writes its part, and process 0 publishes the whole."""
    team = contents.team
    template = plan.inputs[-1].checkpoint
    has_one_writer = output.is_file or isinstance(template, SingleFile)
    if team.count > 1 and has_one_writer:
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
    """Writes the arrays and the side files of an output into `work`, and commits."""
    team = contents.team
    template = plan.inputs[-1].checkpoint
    place = work / contents.provenance.get("drop_in", "")

    def open_sink() -> Sink:
        if team.index != 0:
            output.check_shared(work)
        file_format = formats.by_suffix(output.path)
        if file_format:
            return file_format.create(place, contents, template)
        return template.sink(place, contents)

    def copy(name: str) -> None:
        team.check()
        _copy(name, output.files[name], work, place)

    def finish() -> None:
        sizes = _sizes_to_copy(output)
        with template.reading("a file to copy"):
            _concurrency.each(copy, team.share(sizes), _FILE_THREADS)
            sink.finish()
        template.verify()  # The copies were read after the engine's own check.

    def commit() -> None:
        sink.commit()
        _reopen(place, contents, output.path)
        team.check()

    sink = team.everywhere(open_sink)
    shards = team.everywhere(lambda: _tasks.share(plan, sink.chunks, team))
    failed = _executor.execute(
        plan, [sink], shards=shards, team=team, progress=progress
    )
    if failed:
        raise failed[0]
    team.everywhere(finish)
    team.first(commit)


def _sizes_to_copy(output: Destination) -> dict[str, int]:
    """The size of each file that `_copy` makes. The format's sink writes the rest."""
    sizes = {}
    for name, source in output.files.items():
        if source:
            sizes[name] = source.size
        elif name.startswith("../"):
            # A sink writes only inside the checkpoint. A file beside it with no source
            # is an empty marker, such as Orbax's commit file.
            sizes[name] = 0
    return sizes


def _copy(name: str, source: Entry | None, work: epath.Path, place: epath.Path) -> None:
    """Copies a file into the checkpoint at `place`, or for "../name" into `work`."""
    is_beside = name.startswith("../")
    path = work / name.removeprefix("../") if is_beside else place / name
    if source:
        source.copy_to(path)
    else:
        _storage.write(path, b"")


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

    def fingerprint(name: str) -> str | None:
        file = sources[name]
        return _replacing.fingerprint(file) if file else None

    names = sorted(sources.keys() - of_the_store)
    fingerprints = _concurrency.each(fingerprint, names, _FILE_THREADS)
    return dict(zip(names, fingerprints, strict=True))


def _reopen(place: epath.Path, contents: Contents, path: epath.Path) -> None:
    """Checks that what was written opens, before it replaces anything."""
    cause = "it holds other arrays than were written."
    try:
        entry = _storage.look_up(place) or Entry(place, is_dir=False)
        written = formats.identify(entry)
        specs = written.view(written.leaves).specs.values()
        if sorted(map(repr, specs)) == sorted(map(repr, contents.specs.values())):
            return
    except Unreadable as error:
        cause = f"it {error.problem}"
    raise ValueError(f"{path} was not written, because it would not open: {cause}")
