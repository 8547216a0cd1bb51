"""Rebuilds weight averages from a folder of post-hoc snapshots.

optax-ema info FOLDER
optax-ema reconstruct FOLDER (--sigma_rel=0.15 | --decay=0.999) --output=DIR
"""

import collections
import functools
import math
import sys
import warnings
from collections.abc import Sequence

import orbax.checkpoint as ocp
from absl import app, flags, logging
from etils import epath
from rich import console, progress

from optax_ema_ext.posthoc import _folder, _run

_SIGMA_REL = flags.DEFINE_float("sigma_rel", None, "Rebuild this power average.")
_DECAY = flags.DEFINE_float("decay", None, "Rebuild the moving average of this decay.")
_STEP = flags.DEFINE_integer("step", None, "End at this snapshot, not at the last.")
_OUTPUT = flags.DEFINE_string("output", None, "The Orbax checkpoint to write.")
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace a checkpoint at --output.")

_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


def _info(directory: str) -> None:
    run = _run.load(directory)
    errors = {width: run.fit(width, step=_STEP.value).error for width in _WIDTHS}
    folder = _folder.locate(directory)
    records = _folder.scan(folder)
    weights = sum(map(math.prod, records[0].shapes))
    print(f"{folder}: {weights:,} weights in {len(records[0].shapes):,} arrays")
    print(f"tracked sigma_rels {run.sigma_rels}, every {run.every}\n")
    print(f"{'step':>10}  snapshot")
    kept = {record.name for record in _folder.current(records)}
    for record in records:
        note = "" if record.name in kept else "  (set aside)"
        print(f"{record.step:>10}  {record.name}{note}")
    print(f"\n{'sigma_rel':>10}  expected error, over the distance to the live weights")
    for width, error in errors.items():
        print(f"{width:>10}  {error:.2g}")


def _check_output(output: epath.Path) -> None:
    if any(map(_folder.is_snapshot, (output, *output.parents))):
        raise ValueError(f"{output} is part of a snapshot. Choose another --output.")
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / "_CHECKPOINT_METADATA").exists() or any(
        map(_folder.is_snapshot, output.iterdir())
    ):
        raise ValueError(
            f"{output} exists and is not a checkpoint. Choose another --output."
        )
    if not _OVERWRITE.value:
        raise ValueError(f"{output} exists. Pass --overwrite to replace it.")


def _reconstruct(directory: str) -> None:
    if (_SIGMA_REL.value is None) == (_DECAY.value is None) or not _OUTPUT.value:
        raise ValueError(
            "reconstruct needs --output, and one of --sigma_rel and --decay."
        )
    run = _run.load(directory)
    fit = run.fit(_SIGMA_REL.value, decay=_DECAY.value, step=_STEP.value)
    output = _folder.locate(_OUTPUT.value)
    _check_output(output)
    names = collections.Counter(".".join(p) for p in run._records[0].paths)
    if clashes := [name for name, count in names.items() if count > 1]:
        raise ValueError(
            f"Orbax would store two weights under the one name {clashes[0]!r}. Use "
            "Run.reconstruct from Python."
        )
    stderr = console.Console(stderr=True)
    bar = functools.partial(
        progress.track,
        description="Reading snapshots",
        console=stderr,
        disable=not stderr.is_terminal,
    )
    tree = _run.rebuild(run, fit, None, bar)
    with ocp.StandardCheckpointer() as checkpointer:
        # Orbax saves trees, not a bare array.
        tree = tree if isinstance(tree, dict) else {"params": tree}
        checkpointer.save(output, tree, force=True)
    print(f"Wrote {output} (expected error {fit.error:.2g}).")


def _report(message: object, *_: object) -> None:
    print(f"optax-ema: {' '.join(str(message).splitlines())}", file=sys.stderr)


def _parse(argv: list[str]) -> list[str]:
    if {"-h", "--help"} & set(argv):  # absl would describe the launcher script.
        print(__doc__, flags.FLAGS.module_help(__name__), sep="")
        sys.exit(0)
    try:
        return flags.FLAGS(argv)
    except flags.Error as error:
        _report(error)
        sys.exit(2)


def _main(argv: Sequence[str]) -> int:
    commands = {"info": _info, "reconstruct": _reconstruct}
    if len(argv) != 3 or argv[1] not in commands:
        _report(
            f"Expected 'info FOLDER' or 'reconstruct FOLDER'; got {list(argv[1:])}."
        )
        return 2
    logging.set_verbosity(logging.FATAL)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _report
            commands[argv[1]](argv[2])
    except (OSError, ValueError) as error:
        _report(error)
        return 1
    return 0


def run() -> None:
    """The `optax-ema` command."""
    app.run(_main, flags_parser=_parse)
