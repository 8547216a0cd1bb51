"""The subcommands' flags, and their help."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from absl import flags

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


class _Command(NamedTuple):
    usage: str
    summary: str
    example: str
    flags: tuple[str, ...]


_READING = "step", "root", "include", "exclude", "memory"
_INPUTS = (
    "history",
    "select",
    "best",
    "metric",
    "metric_mode",
    "mode",
    "strict",
    *_READING,
)
_FOLLOWING = "history", "keep", "poll", "once", "until", "idle", "rewind"
_SCORING = "evaluate", "score", "score_pattern", "record", "budget", "jobs", "plot"
PEERS = "coordinator", "num_processes", "process_id"
OUTPUTS = "output", "drop_in", "optimizer", "dtype", "overwrite"
TARGETS = "last", "weights", "anneal", "sigma_rel", "decay", "ema"
COMMANDS = {
    "info": _Command(
        "info FOLDER",
        "Lists a run's steps and what would be averaged, or says what made an output.",
        "info ckpts",
        _INPUTS,
    ),
    "search": _Command(
        "search FOLDER --evaluate=COMMAND [--output=OUT]",
        "Finds the average that your evaluation scores best. In place of FOLDER, you "
        "may name several checkpoints.",
        'search ckpts --evaluate="python eval.py {}" --score=loss --output=best',
        (*_SCORING, "strategy", *OUTPUTS, *_INPUTS),
    ),
    "average": _Command(
        "average (FOLDER | CHECKPOINT...) [TARGET] --output=OUT",
        "Writes one average. TARGET says which, as --last=5 does. Without one, it is "
        "the mean of the checkpoints that you name or select.",
        "average ckpts --last=5 --output=averaged --drop_in",
        (*TARGETS, "anneal_from", *OUTPUTS, *_INPUTS, "distributed", *PEERS),
    ),
    "follow": _Command(
        "follow FOLDER --history=DIR [--evaluate=COMMAND]",
        "Runs beside a training job, and remembers its checkpoints in a few stored "
        "means. With --evaluate, it also scores averages, and keeps the best.",
        'follow ckpts --history=history --evaluate="python eval.py {}" --output=best',
        (
            *_FOLLOWING,
            *_SCORING,
            "tensorboard",
            "mode",
            "output",
            "drop_in",
            "optimizer",
            "dtype",
            "strict",
            *_READING[1:],
        ),
    ),
    "extract": _Command(
        "extract CHECKPOINT --output=OUT",
        "Writes the average that an optimizer kept during training.",
        "extract ckpts --output=ema.safetensors",
        ("name", "output", "drop_in", "dtype", "overwrite", *_READING),
    ),
}


class _Size(flags.ArgumentParser):
    def parse(self, argument: str) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        found = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]i?)?b?", str(argument).lower())
        size = int(float(found[1]) * _UNITS[found[2] or ""]) if found else 0
        if size < 10**6:
            raise ValueError("it must be at least 1MB, and written like 500MB or 2GB.")
        return size


_HELP = {
    "last": "Take the mean of the last N checkpoints.",
    "weights": "Give each checkpoint a weight, as 1,2,1.",
    "anneal": "Imitate this learning-rate decay: linear, cosine or sqrt.",
    "anneal_from": "The step where --anneal starts.",
    "sigma_rel": "Approximate power_ema, whose window grows with this value.",
    "decay": "Approximate ema_params with this decay.",
    "ema": "Take the average of this name that the optimizer kept, such as ema.",
    "step": "End at this step, and not at the last.",
    "select": "Use only these steps: a list, as 100,400,700; a range, as 100:900; or "
    "those of a range that are at least a gap apart, as 100:900:200.",
    "best": "Use only the N checkpoints with the best --metric.",
    "metric": "A metric that the trainer stored, such as eval_loss.",
    "metric_mode": "Whether the best --metric is the min or the max. The default is "
    "min if its name has 'loss' in it, and else --mode.",
    "mode": "Whether the best score is the min, as by default, or the max.",
    "root": "Use only this subtree, such as state/params.",
    "include": "Average the leaves that this glob matches, or copy the files. It may "
    "be given several times.",
    "exclude": "Copy the leaves that this glob matches from the last input, or leave "
    "out the files. For extract, leave out the leaves. It may be given several "
    "times, and wins over --include.",
    "strict": "Average inputs that are not the same model, or across a break in a "
    "history, with a warning.",
    "memory": "The memory for data that is being read or written, such as 2GB.",
    "output": "The folder to write, or a .safetensors, .npz or .msgpack file.",
    "drop_in": "Write a run that the trainer opens: a copy of the latest "
    "checkpoint that is used, with averaged weights.",
    "optimizer": "Leave the optimizer's state out of the output.",
    "dtype": "Write the weights in this dtype, such as bfloat16.",
    "overwrite": "Replace an earlier output at --output.",
    "distributed": "Share the work among processes that all run this command. Under "
    "Slurm or Open MPI 4, they find each other.",
    "coordinator": "Elsewhere, the HOST:PORT at which process 0 is to listen.",
    "num_processes": "With --coordinator, how many processes there are.",
    "process_id": "With --coordinator, this process's number, counted from 0.",
    "evaluate": "The command that scores an average. {} stands for its path, {name} "
    "for its name, {step} for its last step, and {job} for a number below --jobs that "
    "no other running one has.",
    "score": "The name before the score in what the command prints. Without it, the "
    "last line must be one number, or `name: number`.",
    "score_pattern": "A regular expression with one group, around the score. It reads "
    "output that --score cannot.",
    "record": "A JSON Lines file that gets each score, so that none is repeated.",
    "budget": "The most evaluations. The default is 12, or all that a soup needs.",
    "jobs": "How many evaluations run at once.",
    "plot": "A .png or .svg file to draw the scores in.",
    "tensorboard": "A folder in which to write the scores for TensorBoard.",
    "strategy": "window, for one run's checkpoints; soup, for several fine-tunes; or "
    "interpolate, for a mix of two models.",
    "history": "The folder in which `follow` remembers the run's checkpoints.",
    "keep": "The most means that the history stores. The default is 8.",
    "poll": "The seconds between looks at the run. The default is 30.",
    "once": "End after the steps that are there now.",
    "until": "End after this step.",
    "idle": "End when no step has arrived for this many seconds.",
    "rewind": "Set aside all that came after this step, to which the trainer has gone "
    "back. Pass it once.",
    "name": "The average to extract, if there are several.",
}
_DEFAULTS = {
    "strict": True,
    "optimizer": True,
}
_DEFAULTS |= dict.fromkeys(("drop_in", "overwrite", "once", "distributed"), False)
_PARSERS = {
    **dict.fromkeys(
        ("last", "step", "best", "budget", "jobs", "keep", "until"),
        flags.IntegerParser(),
    ),
    **dict.fromkeys(("sigma_rel", "decay", "poll", "idle"), flags.FloatParser()),
    "weights": flags.ListParser(),
    "anneal": flags.EnumParser(["linear", "cosine", "sqrt"]),
    "num_processes": flags.IntegerParser(lower_bound=1),
    **dict.fromkeys(
        ("anneal_from", "process_id", "rewind"), flags.IntegerParser(lower_bound=0)
    ),
    **dict.fromkeys(("mode", "metric_mode"), flags.EnumParser(["min", "max"])),
    "strategy": flags.EnumParser(["window", "soup", "interpolate"]),
    "memory": _Size(),
}


def _define() -> flags.FlagValues:
    """Our own set of flags, since absl's global one has other libraries' flags too."""
    own = flags.FlagValues()
    for name, text in _HELP.items():
        if name in _DEFAULTS:
            flags.DEFINE_bool(name, _DEFAULTS[name], text, own)
        elif name in ("include", "exclude"):
            flags.DEFINE_multi_string(name, None, text, own)
        else:
            parser = _PARSERS.get(name, flags.ArgumentParser())
            flags.DEFINE(
                parser, name, {"jobs": 1, "strategy": "window"}.get(name), text, own
            )
    return own


def parse(argv: Sequence[str]) -> tuple[str, list[str], flags.FlagValues]:
    """The subcommand, its paths and its flags."""
    options = _define()
    _, *words = options(list(argv))
    if len(words) < 2 or words[0] not in COMMANDS:
        raise flags.Error(
            "Expected 'info FOLDER', or another of the subcommands "
            f"{', '.join(list(COMMANDS)[1:])} with its paths; got {words}. See --help."
        )
    command, *paths = words
    taken = set(COMMANDS[command].flags)
    if command == "info":  # So that a line can be tried with `info` first.
        taken = set(options) - {"distributed", *PEERS}
    for name in (x for x in options if options[x].present):
        if name not in taken:
            raise flags.Error(
                f"{command} does not take --{name}; see {command} --help."
            )
        if any(
            x.startswith(f"--{name}=--") for x in spelled(name, options[name].value)
        ):
            raise flags.Error(f"--{name} needs a value, as --{name}=VALUE.")
        if name in PEERS and not options.distributed:
            raise flags.Error(f"--{name} goes with --distributed. Add that flag.")
    return command, paths, options


def spelled(name: str, value: object) -> list[str]:
    """The words that give a flag this value."""
    if isinstance(value, bool):
        return [f"--{'no' * (not value)}{name}"]
    return [f"--{name}={x}" for x in (value if isinstance(value, list) else [value])]


def help_text(command: str | None) -> str:
    def entry(head: str, text: str, indent: int) -> str:
        lead = f"  {head}".ljust(indent)
        return textwrap.fill(
            text, 88, initial_indent=lead, subsequent_indent=" " * indent
        )

    if command is None:
        rows = [
            f"  optax-ema {COMMANDS[x].usage}\n{entry('', COMMANDS[x].summary, 6)}"
            for x in COMMANDS
        ]
        end = "`optax-ema SUBCOMMAND --help` lists that subcommand's flags."
        return "\n\n".join(["Averages the weights in a run's checkpoints.", *rows, end])
    own = COMMANDS[command]
    rows = [
        entry(f"--{'no' * _DEFAULTS.get(x, False)}{x}", _HELP[x], 19) for x in own.flags
    ]
    summary = textwrap.fill(own.summary, 88)
    example = f"Example: optax-ema {own.example}"
    return "\n\n".join([f"optax-ema {own.usage}", summary, example, "\n".join(rows)])
