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


_INPUTS = "select", "best", "metric", "mode", "root", "strict", "memory"
_OUTPUTS = "output", "drop_in", "optimizer", "dtype", "overwrite"
TARGETS = "last", "weights", "anneal", "sigma_rel", "decay"
COMMANDS = {
    "info": _Command(
        "info FOLDER",
        "Lists a run's steps, metrics and weights, or says what made an output.",
        "info ckpts",
        ("root", "select", "step"),
    ),
    "search": _Command(
        "search FOLDER --evaluate=COMMAND [--output=OUT]",
        "Finds the average that your evaluation scores best.",
        'search ckpts --evaluate="python eval.py {}" --output=best --drop_in',
        ("evaluate", "budget", *_OUTPUTS, "step", *_INPUTS),
    ),
    "average": _Command(
        "average (FOLDER | CHECKPOINT...) [TARGET] --output=OUT",
        "Writes one average. Without a target, it is the mean of the checkpoints that "
        "you name or select. `reconstruct` is another name for it.",
        "average ckpts --last=5 --output=averaged --drop_in",
        (*TARGETS, "anneal_from", "step", *_OUTPUTS, *_INPUTS),
    ),
    "extract": _Command(
        "extract CHECKPOINT --output=OUT",
        "Writes the average that an optimizer kept during training.",
        "extract ckpts --output=ema.safetensors",
        ("name", "output", "overwrite", "memory"),
    ),
}
COMMANDS["reconstruct"] = COMMANDS["average"]


class _Size(flags.ArgumentParser):
    def parse(self, argument: str) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        found = re.fullmatch(r"(\d+\.?\d*) ?([kmgt]i?)?b?", str(argument).lower())
        size = int(float(found[1]) * _UNITS[found[2] or ""]) if found else 0
        if size < 10**6:
            raise ValueError("it must be at least 1MB, and written like 500MB or 2GB.")
        return size


def _define() -> flags.FlagValues:
    """Our own set of flags, since absl's global one has other libraries' flags too."""
    own = flags.FlagValues()
    shapes, modes = ["linear", "cosine", "sqrt"], ["min", "max"]
    for define, name, default, *rest in (
        (flags.DEFINE_integer, "last", None, "Take the mean of the last N checkpoints."),
        (flags.DEFINE_list, "weights", None, "Give each checkpoint a weight, as 1,2,1."),
        (flags.DEFINE_enum, "anneal", None, shapes, "Imitate this learning-rate decay."),
        (flags.DEFINE_integer, "anneal_from", None, "The step where that decay starts.", 0),
        (flags.DEFINE_float, "sigma_rel", None, "Rebuild the power average of this width."),
        (flags.DEFINE_float, "decay", None, "Rebuild the moving average of this decay."),
        (flags.DEFINE_integer, "step", None, "End at this step, and not at the last."),
        (flags.DEFINE_string, "select", None, "Use only these steps: 100,400,700; or FIRST:LAST; or FIRST:LAST:GAP for steps at least GAP apart."),
        (flags.DEFINE_integer, "best", None, "Use only the N checkpoints with the best --metric."),
        (flags.DEFINE_string, "metric", None, "A metric that the trainer stored, such as eval_loss."),
        (flags.DEFINE_enum, "mode", None, modes, "Whether the lowest or the highest is best. For a score, and a metric with 'loss' in its name, the default is min."),
        (flags.DEFINE_string, "root", None, "Average only this subtree, such as state/params."),
        (flags.DEFINE_bool, "strict", True, "Allow inputs whose leaves or LoRA scales differ."),
        (flags.DEFINE_string, "output", None, "The folder to write, or a .safetensors, .npz or .msgpack file."),
        (flags.DEFINE_bool, "drop_in", False, "Write a run that the trainer opens: a copy of the last checkpoint, with averaged weights."),
        (flags.DEFINE_bool, "optimizer", True, "Leave the optimizer's state out of the output."),
        (flags.DEFINE_string, "dtype", None, "Write the weights in this dtype, such as bfloat16."),
        (flags.DEFINE_bool, "overwrite", False, "Replace a checkpoint at --output."),
        (flags.DEFINE_string, "evaluate", None, "The command that scores an average. {} stands for its path, and the score is the last number that it prints."),
        (flags.DEFINE_integer, "budget", 12, "The most evaluations. The default is 12.", 1),
        (flags.DEFINE_string, "name", None, "The average to extract, if there are several."),
    ):  # fmt: skip
        define(name, default, *rest, flag_values=own)  # pyright: ignore[reportArgumentType, reportCallIssue]
    flags.DEFINE(
        _Size(), "memory", None, "The budget for data in flight, such as 2GB.", own
    )
    return own


def parse(argv: Sequence[str]) -> tuple[str, list[str], flags.FlagValues]:
    """The subcommand, its paths and its flags."""
    options = _define()
    _, *words = options(list(argv))
    if len(words) < 2 or words[0] not in COMMANDS:
        raise flags.Error(
            "Expected 'info FOLDER', 'search FOLDER', 'average FOLDER' or 'extract "
            f"CHECKPOINT'; got {words}. See --help."
        )
    command, *paths = words
    unused = [
        x for x in options if options[x].present and x not in COMMANDS[command].flags
    ]
    if unused and command != "info":  # So that a line can be tried with `info` first.
        raise flags.Error(
            f"{command} does not take --{unused[0]}; see {command} --help."
        )
    return command.replace("reconstruct", "average"), paths, options


def help_text(command: str | None) -> str:
    def entry(head: str, text: str, indent: int) -> str:
        lead = f"  {head}".ljust(indent)
        return textwrap.fill(
            text, 88, initial_indent=lead, subsequent_indent=" " * indent
        )

    if command is None:
        names = [name for name in COMMANDS if name != "reconstruct"]
        rows = [
            f"  optax-ema {COMMANDS[x].usage}\n{entry('', COMMANDS[x].summary, 6)}"
            for x in names
        ]
        end = "`optax-ema SUBCOMMAND --help` lists that subcommand's flags."
        return "\n\n".join(["Averages the weights in a run's checkpoints.", *rows, end])
    own, options = COMMANDS[command], _define()
    rows = [
        entry(f"--{'no' * (options[x].default is True)}{x}", options[x].help, 18)
        for x in own.flags
    ]
    summary, example = (
        textwrap.fill(own.summary, 88),
        f"Example: optax-ema {own.example}",
    )
    return "\n\n".join([f"optax-ema {own.usage}", summary, example, "\n".join(rows)])
