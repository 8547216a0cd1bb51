"""Averages the weights in checkpoints: Orbax, safetensors, or post-hoc snapshots.

optax-ema info FOLDER [--root=PATH]
optax-ema average FOLDER --last=5 --output=OUT
optax-ema average FOLDER (--sigma_rel=0.15 | --decay=0.999) --output=OUT
optax-ema average FOLDER --anneal=linear --anneal_from=STEP --output=OUT
optax-ema average A B C [--weights=1,2,1] --output=OUT
optax-ema extract CHECKPOINT [--name=NAME] --output=OUT

`reconstruct` is an older name for `average`.
"""

import collections
import contextlib
import gc
import math
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import optax
from absl import app, flags, logging
from rich import console, progress

from optax_ema_ext import _loading
from optax_ema_ext._io import _discovery, _locations, _roots, _streaming
from optax_ema_ext._tree import _arrays, _paths
from optax_ema_ext.posthoc import _exporting, _fitting, _folder, _opening
from optax_ema_ext.posthoc._series import Series

_ANNEALS = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + jnp.cos(jnp.pi * x)) / 2,
    "sqrt": lambda x: 1 - jnp.sqrt(x),
}
_LAST = flags.DEFINE_integer("last", None, "Take the mean of the last so many.")
_SIGMA_REL = flags.DEFINE_float("sigma_rel", None, "Rebuild this power average.")
_DECAY = flags.DEFINE_float("decay", None, "Rebuild the moving average of this decay.")
_ANNEAL = flags.DEFINE_enum(
    "anneal", None, list(_ANNEALS), "Imitate this learning-rate decay."
)
_ANNEAL_FROM = flags.DEFINE_integer(
    "anneal_from", None, "The step at which it starts.", 0
)
_WEIGHTS = flags.DEFINE_list("weights", None, "A weight for each checkpoint, as 1,2,1.")
_ROOT = flags.DEFINE_string(
    "root", None, "Use only this subtree, such as state/params."
)
_STEP = flags.DEFINE_integer("step", None, "End at this step, not at the last.")
_NAME = flags.DEFINE_string(
    "name", None, "The average to extract, if there are several."
)
_DTYPE = flags.DEFINE_string("dtype", None, "Write the weights in this dtype.")
_OUTPUT = flags.DEFINE_string(
    "output", None, "The folder or .safetensors file to write."
)
_OVERWRITE = flags.DEFINE_bool("overwrite", False, "Replace a checkpoint at --output.")

_TARGETS = (_LAST, _SIGMA_REL, _DECAY, _ANNEAL, _WEIGHTS)
_WIDTHS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)


def _open(paths: Sequence[str]) -> Series:
    return _opening.open_series(paths if len(paths) > 1 else paths[0], _ROOT.value)


def _refuse(command: str, *unused: flags.FlagHolder) -> None:
    if given := [flag.name for flag in unused if flag.value is not None]:
        raise ValueError(f"{command} does not take --{given[0]}; see --help.")


@contextlib.contextmanager
def _bar() -> Iterator[_streaming.Progress]:
    stderr = console.Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    hidden = not stderr.is_terminal
    with progress.Progress(
        *columns, console=stderr, transient=True, disable=hidden
    ) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _info(paths: Sequence[str]) -> None:
    series = _open(paths)
    last, specs = series.points[-1].weights, series.model(-1).specs
    count = sum(math.prod(x.shape) for x in specs.values() if _arrays.is_weight(x))
    print(f"{_locations.locate(paths[-1])}: {count:,} weights in {len(specs):,} arrays")
    if series.sigma_rels:
        print(f"tracked sigma_rels {list(series.sigma_rels)}, every {series.every}")

    rows = [(point.step, point.weights.path.name) for point in series.points]
    if series.is_snapshots:
        kept = {name for _, name in rows}
        rows = [
            (x.step, str(x) if str(x) in kept else f"{x}  (set aside)")
            for x in sorted(_folder.listing(last.path.parent).snapshots)
        ]
    print(f"\n{'step':>10}  {'snapshot' if series.is_snapshots else 'checkpoint'}")
    for step, name in rows:
        print(f"{step:>10}  {name}")

    groups = collections.defaultdict(list)
    for shown, key in _roots.within(last.keys(), series.root or "").items():
        note = "" if _roots.below(key, series.root) is not None else "  (left out)"
        parts = _roots.parts(shown)
        groups[_paths.spell(parts[:2]) + note].append(last.specs[key])
    print(f"\n{'MB':>10}  {'arrays':>6}  path")
    for name, group in sorted(groups.items()):
        size = sum(math.prod(x.shape) * x.dtype.itemsize for x in group)
        print(f"{size / 1e6:>10,.1f}  {len(group):>6}  {name}")

    if series.sigma_rels:
        print(f"\n{'sigma_rel':>10}  expected error, over the distance to live weights")
        for width in _WIDTHS:
            error = _fitting.fit(series, width, step=_STEP.value).error
            print(f"{width:>10}  {error:.2g}")


def _schedule(series: Series) -> optax.Schedule | None:
    shape, start = _ANNEAL.value, _ANNEAL_FROM.value
    if shape is None and start is None:
        return None
    end = series.steps[-1] if _STEP.value is None else _STEP.value
    if shape is None or start is None or start >= end:
        raise ValueError(
            "--anneal needs a shape, and --anneal_from a step before the last. The "
            f"steps here run from {series.steps[0]} to {end}."
        )
    return lambda n: _ANNEALS[shape](
        jnp.clip((n - float(start)) / float(end - start), 0, 1)
    )


def _weights(paths: Sequence[str], series: Series) -> list[float] | None:
    if _WEIGHTS.value is not None:
        try:
            return list(map(float, _WEIGHTS.value))
        except ValueError:
            raise ValueError(
                f"--weights takes numbers, as 1,2,1; got {_WEIGHTS.value}."
            ) from None
    if all(flag.value is None for flag in _TARGETS):
        return [1.0] * sum(
            _STEP.value is None or x <= _STEP.value for x in series.steps
        )
    steps = _discovery.steps_of(list(map(_locations.locate, paths)))
    if steps and steps != sorted(steps):  # As a shell's * sorts 1000 before 500.
        raise ValueError(
            f"The checkpoints are given out of order, with the steps {steps}. Pass "
            "their folder, or name them in order."
        )
    return None


def _average(paths: Sequence[str]) -> None:
    _refuse("average", _NAME)
    targets = sum(flag.value is not None for flag in _TARGETS)
    if not _OUTPUT.value:
        raise ValueError("average needs --output, the folder or file to write.")
    if targets > 1 or (targets == 0 and len(paths) == 1):
        raise ValueError(
            "average needs one target: --last, --anneal, --weights, or one of "
            "--sigma_rel and --decay."
        )
    series = _open(paths)
    fit = _fitting.fit(
        series,
        _SIGMA_REL.value,
        decay=_DECAY.value,
        anneal=_schedule(series),
        weights=_weights(paths, series),
        last=_LAST.value,
        step=_STEP.value,
    )
    with _bar() as bar:
        output = _exporting.export(
            series,
            fit,
            _OUTPUT.value,
            dtype=_DTYPE.value,
            overwrite=_OVERWRITE.value,
            progress=bar,
        )
    columns = [*(f"power_{width}" for width in series.sigma_rels), "weight"]
    print(f"{'step':>10}" + "".join(f"{name:>12}" for name in columns) + "  input")
    for point, row in zip(series.points, fit.coefficients, strict=False):
        if abs(row).max() > 1e-8:
            cells = "".join(f"{x:>12.4g}" for x in row)
            print(f"{point.step:>10}{cells}  {point.weights.path}")
    print(f"Wrote {output} (expected error {fit.error:.2g}).")


def _extract(paths: Sequence[str]) -> None:
    _refuse("extract", *_TARGETS, _ANNEAL_FROM, _ROOT, _STEP, _DTYPE)
    if not _OUTPUT.value or len(paths) > 1:
        raise ValueError("extract needs one checkpoint, and --output.")
    with _bar() as bar:
        name, output = _loading.extract(
            paths[0],
            _OUTPUT.value,
            name=_NAME.value,
            overwrite=_OVERWRITE.value,
            progress=bar,
        )
    print(f"Wrote the average {name!r} to {output}.")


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
    commands = {
        "info": _info,
        "average": _average,
        "reconstruct": _average,
        "extract": _extract,
    }
    if len(argv) < 3 or argv[1] not in commands:
        _report(
            "Expected 'info FOLDER', 'average FOLDER' or 'extract CHECKPOINT'; got "
            f"{list(argv[1:])}."
        )
        return 2
    logging.set_verbosity(logging.FATAL)
    # A scheduler's SIGTERM then clears an unfinished output, as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = _report
            commands[argv[1]](argv[2:])
    except (OSError, ValueError, ImportError, MemoryError) as error:
        _report(error)
        return 1
    except KeyboardInterrupt:
        _report("Interrupted.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _unraisable(event: "sys.UnraisableHookArgs") -> None:
    """When one of Orbax's reads fails, the others may end after its event loop."""
    if str(event.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(event)


def run() -> None:
    """The `optax-ema` command."""
    jax.config.update("jax_platforms", "cpu")  # Leave accelerators to the training job.
    gc.freeze()  # Or Python spends half a second at exit on what the imports made.
    sys.unraisablehook = _unraisable  # A failure stays one line.
    app.run(_main, flags_parser=_parse)
