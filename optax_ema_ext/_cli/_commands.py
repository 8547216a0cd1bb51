"""The subcommands."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from absl.flags import FlagValues

from optax_ema_ext import posthoc
from optax_ema_ext._cli import _flags, _joining
from optax_ema_ext._util import _messages

_ATTEMPTS = 10  # How often a command starts again after a follower changed a mean.
# The flags of a search that `average` also needs, to write the same result.
_REPEATED = "history", "root", "include", "exclude", "strict", "memory", *_flags.OUTPUTS


@contextlib.contextmanager
def _bar(is_shown: bool = True) -> Iterator[Callable[[int, int], object]]:
    """A progress bar on a terminal. It shows only while something is being read."""
    from rich import console, progress  # By now, a missing extra has been reported.

    stderr = console.Console(stderr=True)
    columns = *progress.Progress.get_default_columns(), progress.DownloadColumn()
    is_shown = is_shown and stderr.is_terminal
    bar = progress.Progress(
        *columns, console=stderr, transient=True, disable=not is_shown
    )
    task = bar.add_task("Reading", total=None)

    def update(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if bar.disable:
            return
        if done < total:
            bar.start()
        else:
            bar.stop()

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()


def _selected(text: str, steps: Sequence[int]) -> list[int]:
    """The steps that --select names: a list, or FIRST:LAST:GAP among `steps`."""
    if re.fullmatch(r"\d+(,\d+)*", text):
        return list(map(int, text.split(",")))
    match = re.fullmatch(r"(\d*):(\d*)(?::(\d*))?", text)
    if not match:
        raise ValueError(
            "--select takes steps, as 100,400,700, or a range, as 20000:30000 or "
            f"20000:30000:2000; got {text!r}."
        )
    first = int(match[1] or 0)
    last = int(match[2] or steps[-1])
    gap = int(match[3] or 0)
    chosen: list[int] = []
    for step in reversed(steps):  # So that the newest is always among them.
        is_far_enough = not chosen or chosen[-1] - step >= gap
        if first <= step <= last and is_far_enough:
            chosen.append(step)
    return chosen


def _open(paths: Sequence[str], options: FlagValues) -> posthoc.Run:
    """Loads the run, and narrows it to the steps that --select and --best pick."""
    is_unpaired = (options.best is None) != (options.metric is None)
    has_stray_mode = options.metric_mode and not options.metric
    if is_unpaired or has_stray_mode:
        raise ValueError(
            "--best and --metric go together, as --best=3 --metric=eval_loss."
        )
    run = posthoc.load(
        paths if len(paths) > 1 else paths[0],
        root=options.root,
        include=options.include,
        exclude=options.exclude,
        strict=options.strict,
        memory=options.memory,
        history=options.history,
    )
    if options.select is not None:
        run = run.select(_selected(options.select, run.steps))
    if options.best is not None:
        run = _best_steps(run, options)
    return run


def _best_steps(run: posthoc.Run, options: FlagValues) -> posthoc.Run:
    """The part of a run that --best and --metric pick."""
    is_search = options.evaluate is not None
    if options.metric_mode:
        mode = options.metric_mode
    elif is_search and "loss" in options.metric.lower():
        # In a search, --mode=max describes the evaluation's score. It must not also
        # pick the checkpoints with the highest loss.
        mode = None
    else:
        mode = options.mode
    run = run.best(options.best, options.metric, mode=mode)
    if is_search:
        way = "highest" if mode == "max" else "lowest"
        print(f"Searching the steps with the {way} {options.metric}: {run.steps}")
    return run


def _schedule(run: posthoc.Run, options: FlagValues) -> Callable[[Any], Any] | None:
    """The learning-rate decay that --anneal and --anneal_from describe, if any."""
    shape = options.anneal
    start = options.anneal_from
    if shape is None and start is None:
        return None
    end = run.steps[-1] if options.step is None else options.step
    if shape is None or start is None or start >= end:
        raise ValueError(
            "--anneal needs a shape, and --anneal_from a step before the last. The "
            f"steps here run from {run.steps[0]} to {end}."
        )
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_platforms", "cpu")  # Leave accelerators to the training job.

    fall = {
        "linear": lambda x: x,
        "cosine": lambda x: (1 - jnp.cos(jnp.pi * x)) / 2,
        "sqrt": jnp.sqrt,
    }[shape]

    def schedule(step: Any) -> Any:
        progress = jnp.clip((step - float(start)) / float(end - start), 0, 1)
        return 1 - fall(progress)

    return schedule


def _weights(words: list[str] | None) -> list[float] | None:
    """The numbers of --weights, or None without that flag."""
    if words is None:
        return None
    try:
        return [float(word) for word in words]
    except ValueError:
        raise ValueError(f"--weights takes numbers, as 1,2,1; got {words}.") from None


def info(paths: Sequence[str], options: FlagValues) -> None:
    def describe() -> None:
        run = _open(paths, options)
        print(run.describe(options.step))

    _retrying(describe, options)


def _retrying(command: Callable[[], None], options: FlagValues) -> None:
    """Runs a command, and again if a follower has merged the steps that it chose."""
    can_repeat = options.history is not None and not options.distributed
    if can_repeat:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                command()
                return
    command()


def average(paths: Sequence[str], options: FlagValues) -> None:
    _retrying(lambda: _average(paths, options), options)


def _average(paths: Sequence[str], options: FlagValues) -> None:
    """Writes one average. With --distributed, every process runs this.

    A fit is the coefficient of each checkpoint. If it only approximates the target, its
    error is the distance to the target, over the target's distance to the live weights.
    """
    team = _joining.join(options)
    run, fit = team.everywhere(lambda: _fitted(paths, options))
    with _bar(is_shown=team.index == 0) as bar:
        report = run.export(
            fit,
            options.output,
            dtype=options.dtype,
            overwrite=options.overwrite,
            drop_in=options.drop_in,
            optimizer=options.optimizer,
            progress=bar,
            distributed=options.distributed,
        )
    if team.index == 0:
        print(report)
        if fit.error:
            print(f"Its expected error is {fit.error:.2g}.")


def _fitted(
    paths: Sequence[str], options: FlagValues
) -> tuple[posthoc.Run, posthoc.Fit]:
    """Checks the flags of `average`, opens the run, and plans the average."""
    targets = [name for name in _flags.TARGETS if options[name].value is not None]
    is_chosen = len(paths) > 1 or options.select is not None or options.best is not None
    if not options.output:
        raise ValueError("average needs --output, the folder or file to write.")
    if len(targets) > 1 or not (targets or is_chosen):
        raise ValueError(
            "average needs one target: --last, --anneal, --weights, --ema, or one of "
            "--sigma_rel and --decay. For a plain mean, --select or --best is enough."
        )
    if options.mode and options.best is None:
        raise ValueError("average takes --mode only with --best and --metric.")
    run = _open(paths, options)
    fit = run.fit(
        options.sigma_rel,
        decay=options.decay,
        anneal=_schedule(run, options),
        weights=_weights(options.weights),
        last=options.last,
        ema=options.ema,
        step=options.step,
    )
    if options.anneal:
        fit.name = f"anneal={options.anneal} from step {options.anneal_from}"
    return run, fit


def search(paths: Sequence[str], options: FlagValues) -> None:
    if options.evaluate is None:
        raise ValueError('search needs a command, as --evaluate="python eval.py {}".')
    run = _open(paths, options)
    if options.step is not None:
        earlier = [step for step in run.steps if step < options.step]
        run = run.select([options.step, *earlier])
    scores: dict[str, float] = {}

    def report(name: str, score: float) -> None:
        scores[name] = score
        print(f"{name}: {score:.7g}", flush=True)

    try:
        with _bar() as bar:
            result = run.search_files(
                options.evaluate,
                options.output or None,
                mode=options.mode or "min",
                budget=options.budget,
                score=options.score,
                score_pattern=options.score_pattern,
                record=options.record,
                strategy=options.strategy,
                plot=options.plot,
                jobs=options.jobs,
                dtype=options.dtype,
                overwrite=options.overwrite,
                drop_in=options.drop_in,
                optimizer=options.optimizer,
                progress=bar,
                report=report,
            )
    except BaseException:
        if scores:
            _print_scores_so_far(scores)
        raise
    print(f"\n{result}\n")
    if result.export:
        print(f"{result.export}\n")
    command = _same_average(paths, options, run, result.name)
    print(f"This writes the same result:\n{command}")


def _print_scores_so_far(scores: Mapping[str, float]) -> None:
    rows = [(name, f"{score:.7g}") for name, score in scores.items()]
    table = "\n".join(_messages.table([("average", "score"), *rows], "<>"))
    with contextlib.suppress(OSError):
        print(f"\nThe search stopped. The scores so far:\n{table}", flush=True)


def _same_average(
    paths: Sequence[str], options: FlagValues, run: posthoc.Run, name: str
) -> str:
    """The `average` command for a search's result, even after the run has gone on."""
    words = ["optax-ema", "average", *paths, f"--{name}"]
    weighs_a_folder = name.startswith("weights") and len(paths) == 1
    if options.select is not None or options.best is not None or weighs_a_folder:
        words.append(f"--select={','.join(map(str, run.steps))}")
    elif len(paths) == 1 or options.step is not None:
        words.append(f"--step={run.steps[-1]}")
    for flag in _REPEATED:
        if options[flag].present:
            words += _flags.spelled(flag, options[flag].value)
    if not options.output:
        words.append("--output=average")
    return shlex.join(words)


def follow(paths: Sequence[str], options: FlagValues) -> None:
    if not options.history or len(paths) > 1:
        raise ValueError("follow needs the folder of one run, and --history.")
    given: dict[str, Any] = {}
    for name in _flags.COMMANDS["follow"].flags:
        if options[name].present:
            given[name] = options[name].value
    posthoc.follow(paths[0], **given)


def extract(paths: Sequence[str], options: FlagValues) -> None:
    if not options.output or len(paths) > 1:
        raise ValueError("extract needs one checkpoint, and --output.")
    run = _open(paths, options)
    with _bar() as bar:
        report = run.extract(
            options.output,
            name=options.name,
            step=options.step,
            dtype=options.dtype,
            overwrite=options.overwrite,
            drop_in=options.drop_in,
            progress=bar,
        )
    print(report)
