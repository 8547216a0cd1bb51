"""Reads a score from what an evaluation gives. What could be misread is refused."""

import ast
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from optax_ema_ext._tree import _keys

_NUMBER = r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
# After a number, these show that it is part of something else: a unit, a fraction, a
# time, a version, a thousands separator, or a progress bar's share.
_GOES_ON = re.compile(r"\w|[.,/:'-]\d|%\|")
# What may stand between a name and its number: punctuation, a table's rules, and the
# wrappers in which libraries print a scalar.
_BETWEEN = re.compile(
    r"""["'*)\]]*(?:,(?=\d)|[ \t]+is\b)?[ \t:=|│┃↑↓]*"""
    r"""(?:(?:np\.|tf\.)?(?:tensor|(?:device)?array|float\d*)\()?(?P<list>\[*)["'*]*"""
    rf"(?P<number>{_NUMBER})",
    re.IGNORECASE,
)
_ALONE = re.compile(
    rf"(?:(?P<name>[^\W\d][\w/.@()-]*(?: [^\W\d][\w/.@()-]*)*) ?[:=]\s*)?"
    rf"(?P<number>{_NUMBER})%?",
    re.IGNORECASE,
)
_COLOR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class Score(NamedTuple):
    """One evaluation's result.

    Attributes:
      value: The score.
      label: The name under which it was read.
      others: The other numbers that the evaluation gave.
    """

    value: float
    label: str
    others: Mapping[str, float]


def from_value(result: Any, name: str | None) -> Score:
    """The score in what a function returned: a number, or a dict that has `name`."""
    others = _numbers(result) if isinstance(result, Mapping) else {}
    if isinstance(result, Mapping):
        if name not in others:
            raise ValueError(
                f"`evaluate` returned a dict with the numbers {list(others)}. Pass one "
                f"of those as `score`; got {name!r}."
            )
        result = others[name]
    if (value := _as_float(result)) is None:
        raise TypeError(f"`evaluate` must return one number; got {result!r}.")
    return Score(value, name or "score", others)


def _as_float(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return float(value)


def _numbers(data: Mapping[Any, Any]) -> dict[str, float]:
    """The scalars in nested dicts, by their names joined with "/"."""
    flat = _keys.walk(dict(data), lists=False)
    found = {_keys.spell(k): _as_float(x) for k, x in flat if not getattr(x, "ndim", 0)}
    return {name: x for name, x in found.items() if x is not None}


def from_text(output: str, name: str | None) -> Score:
    """The score in a program's standard output."""
    text = _COLOR.sub("", output).replace("\N{MINUS SIGN}", "-")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if name is not None:
        return Score(_named(lines, name), name, _last_dict(lines))
    if not (found := _ALONE.fullmatch(last := lines[-1] if lines else "")):
        raise ValueError(
            f"The evaluation's last line, {last[-200:]!r}, is not one number or `name: "
            "number`. Name the number to read with --score (in Python, score=)."
        )
    return Score(float(found["number"]), found["name"] or "score", _last_dict(lines))


def _named(lines: Sequence[str], name: str) -> float:
    """The number after the last `name`. "loss" wins over "val/loss"."""
    word = re.compile(
        rf"(?<![\w./-])([\w./-]*[./-])?{re.escape(name)}(?![\w@]|[./-]\w)"
    )
    found = [match for line in lines for match in word.finditer(line)]
    found = [match for match in found if not match[1]] or found
    if not found:
        raise ValueError(
            f"The evaluation printed no {name!r} on its standard output. Check "
            f"--score. Its last lines were {[line[-200:] for line in lines[-3:]]}."
        )
    if len(names := sorted({match[0] for match in found})) > 1:
        raise ValueError(f"{name!r} could be any of {names}. Pass one as --score.")
    line, start = found[-1].string, found[-1].end()
    after = _BETWEEN.match(line, start)
    rest = line[after.end() :] if after else ""
    if not after or _GOES_ON.match(rest) or (after["list"] and rest[:1] != "]"):
        raise ValueError(
            f"The last {name!r} that the evaluation printed is not followed by one "
            f"plain number: {line[max(start - 100, 0) : start + 100]!r}. Print it "
            f"last, as `{name}: 2.31`."
        )
    return float(after["number"])


def _last_dict(lines: Sequence[str]) -> dict[str, float]:
    """The numbers in the last lines that are JSON or a printed dict."""
    for n in [n for n, line in enumerate(lines) if line.startswith("{")][:-9:-1]:
        with contextlib.suppress(ValueError, RecursionError):
            return _numbers(json.JSONDecoder().raw_decode(" ".join(lines[n:]))[0])
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return _numbers(ast.literal_eval(lines[n]))
    return {}
