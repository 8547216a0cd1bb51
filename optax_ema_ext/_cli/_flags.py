"""The subcommands' flags, and their help."""

import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from absl import flags

_UNITS = {
    "": 1,
    "k": 10**3,
    "m": 10**6,
    "g": 10**9,
    "t": 10**12,
    "ki": 2**10,
    "mi": 2**20,
    "gi": 2**30,
    "ti": 2**40,
}
_MIN_MEMORY = 10**6  # Bytes.
_HELP_WIDTH = 88
_SUMMARY_INDENT = 6
_FLAG_INDENT = 19


class _Command(NamedTuple):
    """A subcommand's help, and the names of the flags that it takes."""

    usage: str
    summary: str
    example: str
    flags: tuple[str, ...]


_READING = "root", "include", "exclude", "memory"
_INPUTS = (
    "history",
    "select",
    "best",
    "metric",
    "metric_mode",
    "mode",
    "strict",
    "step",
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
            *_READING,
        ),
    ),
    "extract": _Command(
        "extract CHECKPOINT --output=OUT",
        "Writes the average that an optimizer kept during training.",
        "extract ckpts --output=ema.safetensors",
        ("name", "output", "drop_in", "dtype", "overwrite", "step", *_READING),
    ),
}


class _Size(flags.ArgumentParser):
    """Reads a number of bytes, such as 500MB or 2GiB."""

    def parse(self, argument: str) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        match = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]i?)?b?", str(argument).lower())
        size = 0
        if match:
            number, unit = match.groups(default="")
            size = int(float(number) * _UNITS[unit])
        if size < _MIN_MEMORY:
            raise ValueError("it must be at least 1MB, and written like 500MB or 2GB.")
        return size


class _Flag(NamedTuple):
    """One flag.

    Attributes:
      help: What `--help` says of the flag.
      parser: Reads the flag's value. By default the value is any text.
      default: The value if the flag is not given. A bool makes the flag a switch.
      is_repeatable: Whether the flag may be given several times, to make a list.
    """

    help: str
    parser: flags.ArgumentParser = flags.ArgumentParser()
    default: bool | int | str | None = None
    is_repeatable: bool = False


_FLAGS = {
    "last": _Flag(
        "Take the mean of the last N checkpoints.", parser=flags.IntegerParser()
    ),
    "weights": _Flag(
        "Give each checkpoint a weight, as 1,2,1.", parser=flags.ListParser()
    ),
    "anneal": _Flag(
        "Imitate this learning-rate decay: linear, cosine or sqrt.",
        parser=flags.EnumParser(["linear", "cosine", "sqrt"]),
    ),
    "anneal_from": _Flag(
        "The step where --anneal starts.", parser=flags.IntegerParser(lower_bound=0)
    ),
    "sigma_rel": _Flag(
        "Approximate power_ema, whose window grows with this value.",
        parser=flags.FloatParser(),
    ),
    "decay": _Flag(
        "Approximate ema_params with this decay.", parser=flags.FloatParser()
    ),
    "ema": _Flag("Take the average of this name that the optimizer kept, such as ema."),
    "step": _Flag(
        "End at this step, and not at the last.", parser=flags.IntegerParser()
    ),
    "select": _Flag(
        "Use only these steps: a list, as 100,400,700; a range, as 100:900; or those "
        "of a range that are at least a gap apart, as 100:900:200."
    ),
    "best": _Flag(
        "Use only the N checkpoints with the best --metric.",
        parser=flags.IntegerParser(),
    ),
    "metric": _Flag("A metric that the trainer stored, such as eval_loss."),
    "metric_mode": _Flag(
        "Whether the best --metric is the min or the max. The default is min if its "
        "name has 'loss' in it, and else --mode.",
        parser=flags.EnumParser(["min", "max"]),
    ),
    "mode": _Flag(
        "Whether the best score is the min, as by default, or the max.",
        parser=flags.EnumParser(["min", "max"]),
    ),
    "root": _Flag("Use only this subtree, such as state/params."),
    "include": _Flag(
        "Average the leaves that this glob matches, or copy the files. It may be "
        "given several times.",
        is_repeatable=True,
    ),
    "exclude": _Flag(
        "Copy the leaves that this glob matches from the last input, or leave out the "
        "files. For extract, leave out the leaves. It may be given several times, and "
        "wins over --include.",
        is_repeatable=True,
    ),
    "strict": _Flag(
        "Average inputs that are not the same model, or across a break in a history, "
        "with a warning.",
        default=True,
    ),
    "memory": _Flag(
        "The memory for data that is being read or written, such as 2GB.",
        parser=_Size(),
    ),
    "output": _Flag("The folder to write, or a .safetensors, .npz or .msgpack file."),
    "drop_in": _Flag(
        "Write a run that the trainer opens: a copy of the latest checkpoint that is "
        "used, with averaged weights.",
        default=False,
    ),
    "optimizer": _Flag("Leave the optimizer's state out of the output.", default=True),
    "dtype": _Flag("Write the weights in this dtype, such as bfloat16."),
    "overwrite": _Flag("Replace an earlier output at --output.", default=False),
    "distributed": _Flag(
        "Share the work among processes that all run this command. Under Slurm or "
        "Open MPI 4, they find each other.",
        default=False,
    ),
    "coordinator": _Flag("Elsewhere, the HOST:PORT at which process 0 is to listen."),
    "num_processes": _Flag(
        "With --coordinator, how many processes there are.",
        parser=flags.IntegerParser(lower_bound=1),
    ),
    "process_id": _Flag(
        "With --coordinator, this process's number, counted from 0.",
        parser=flags.IntegerParser(lower_bound=0),
    ),
    "evaluate": _Flag(
        "The command that scores an average. {} stands for its path, {name} for its "
        "name, {step} for its last step, and {job} for a number below --jobs that no "
        "other running one has."
    ),
    "score": _Flag(
        "The name before the score in what the command prints. Without it, the last "
        "line must be one number, or `name: number`."
    ),
    "score_pattern": _Flag(
        "A regular expression with one group, around the score. It reads output that "
        "--score cannot."
    ),
    "record": _Flag(
        "A JSON Lines file that gets each score, so that none is repeated."
    ),
    "budget": _Flag(
        "The most evaluations. The default is 12, or all that a soup needs.",
        parser=flags.IntegerParser(),
    ),
    "jobs": _Flag(
        "How many evaluations run at once.", parser=flags.IntegerParser(), default=1
    ),
    "plot": _Flag("A .png or .svg file to draw the scores in."),
    "tensorboard": _Flag("A folder in which to write the scores for TensorBoard."),
    "strategy": _Flag(
        "window, for one run's checkpoints; soup, for several fine-tunes; or "
        "interpolate, for a mix of two models.",
        parser=flags.EnumParser(["window", "soup", "interpolate"]),
        default="window",
    ),
    "history": _Flag("The folder in which `follow` remembers the run's checkpoints."),
    "keep": _Flag(
        "The most means that the history stores. The default is 8.",
        parser=flags.IntegerParser(),
    ),
    "poll": _Flag(
        "The seconds between looks at the run. The default is 30.",
        parser=flags.FloatParser(),
    ),
    "once": _Flag("End after the steps that are there now.", default=False),
    "until": _Flag("End after this step.", parser=flags.IntegerParser()),
    "idle": _Flag(
        "End when no step has arrived for this many seconds.",
        parser=flags.FloatParser(),
    ),
    "rewind": _Flag(
        "Set aside all that came after this step, to which the trainer has gone back. "
        "Pass it once.",
        parser=flags.IntegerParser(lower_bound=0),
    ),
    "name": _Flag("The average to extract, if there are several."),
}


def _define() -> flags.FlagValues:
    """A new set of our flags, since absl's global set has other libraries' too."""
    options = flags.FlagValues()
    for name, flag in _FLAGS.items():
        if isinstance(flag.default, bool):
            flags.DEFINE_bool(name, flag.default, flag.help, options)
        elif flag.is_repeatable:
            flags.DEFINE_multi_string(name, None, flag.help, options)
        else:
            flags.DEFINE(flag.parser, name, flag.default, flag.help, options)
    return options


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
    _check_given_flags(command, options)
    return command, paths, options


def _check_given_flags(command: str, options: flags.FlagValues) -> None:
    """Raises if a flag does not go with the subcommand, or lacks its value."""
    taken = set(COMMANDS[command].flags)
    if command == "info":  # So that a line can be tried with `info` first.
        taken = set(options) - {"distributed", *PEERS}
    given = [name for name in options if options[name].present]
    for name in given:
        if name not in taken:
            raise flags.Error(
                f"{command} does not take --{name}; see {command} --help."
            )
        # A flag with no value takes the next flag for its value.
        words = spelled(name, options[name].value)
        if any(word.startswith(f"--{name}=--") for word in words):
            raise flags.Error(f"--{name} needs a value, as --{name}=VALUE.")
        if name in PEERS and not options.distributed:
            raise flags.Error(f"--{name} goes with --distributed. Add that flag.")


def spelled(name: str, value: object) -> list[str]:
    """The words that give a flag this value."""
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no{name}"]
    if isinstance(value, list):
        return [f"--{name}={item}" for item in value]
    return [f"--{name}={value}"]


def help_text(command: str | None) -> str:
    """The help of a subcommand, or with None, the list of all subcommands."""
    if command is None:
        return _overview()
    return _help_of(COMMANDS[command])


def _overview() -> str:
    paragraphs = ["Averages the weights in a run's checkpoints."]
    for command in COMMANDS.values():
        summary = _entry("", command.summary, _SUMMARY_INDENT)
        paragraphs.append(f"  optax-ema {command.usage}\n{summary}")
    paragraphs.append("`optax-ema SUBCOMMAND --help` lists that subcommand's flags.")
    return "\n\n".join(paragraphs)


def _help_of(command: _Command) -> str:
    rows = []
    for name in command.flags:
        head = f"--no{name}" if _FLAGS[name].default is True else f"--{name}"
        rows.append(_entry(head, _FLAGS[name].help, _FLAG_INDENT))
    paragraphs = [
        f"optax-ema {command.usage}",
        textwrap.fill(command.summary, _HELP_WIDTH),
        f"Example: optax-ema {command.example}",
        "\n".join(rows),
    ]
    return "\n\n".join(paragraphs)


def _entry(head: str, text: str, indent: int) -> str:
    """`text`, wrapped and indented, with `head` in the margin of its first line."""
    lead = f"  {head}".ljust(indent)
    return textwrap.fill(
        text, _HELP_WIDTH, initial_indent=lead, subsequent_indent=" " * indent
    )
