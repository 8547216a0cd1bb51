"""Reads a score from what an evaluation gives. What could be misread is refused."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from optax_ema_ext._checkpoints.search import _printed
from optax_ema_ext._checkpoints.search._printed import Printed
from optax_ema_ext._util import _keys
from optax_ema_ext._util._keys import Path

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
_TERM = re.compile(r"\w[\w@./-]*")
# A number with any unit, such as "14.2it/s". But "5-shot" is a word.
_QUANTITY = re.compile(r"(?!\d+-[a-z])\d.*|nan|inf(inity)?", re.IGNORECASE)
_TABLE_RULES = "|", "│", "┃"
_NUMBER_IN_A_CELL = re.compile(rf"[|│┃]\s*{_NUMBER}\s*[|│┃]")
# As in the columns of a table with no rules, or in "BLEU 4: 23.1".
_SECOND_NUMBER = re.compile(rf"[ \t:=|│┃]+{_NUMBER}(?![\w/%]|[.:-]\d)", re.IGNORECASE)
_ERROR_BAR = re.compile(rf"(±|\+/-)[\s|│┃]*{_NUMBER}")
_INDENT = re.compile(r"[\s*•-]+")
_NUMBERED = re.compile(r"(?P<word>[^\W\d]+) (?P<number>\d+):? +$")
_COUNTER = re.compile("step|epoch|iter|batch|update|^it$|^ep$", re.IGNORECASE)
_SHOWN_LINES = 6
_SHOWN_NAMES = 20
_SHOWN_WIDTH = 200  # The most characters of one line that an error quotes.
_REACH = 1000  # Of a very long line, so many characters on each side of a name count.
_OR_A_PATTERN = "or pass --score_pattern (in Python, score_pattern=)"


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


class NotPrinted(ValueError):
    """The output has no trace of the score."""


class _Place(NamedTuple):
    """One mention of the score's name.

    Attributes:
      name: The whole name or path, which ends in the name that was asked for.
      value: The number after the name, or None if no plain number follows.
      line: The line, or all the lines of a dict.
      start: The mention's offset in the output.
      structure: The dict or list that holds the mention, if any.
      has_digits: Whether something like a number follows, even if it is not plain.
    """

    name: str
    value: float | None
    line: str
    start: int
    structure: Printed | None = None
    has_digits: bool = True


def from_value(result: Any, name: str | None) -> Score:
    """The score in what a function returned: a number, or a dict that has `name`."""
    if not isinstance(result, Mapping):
        value = _as_float(result)
        if value is None:
            raise TypeError(f"`evaluate` must return one number; got {result!r}.")
        return Score(value, name or "score", {})
    numbers = _numbers(dict(result))
    if name in numbers:
        matches = [name]
    else:
        matches = [path for path in numbers if name and _ends_with(path, name)]
    if len(matches) != 1:
        raise ValueError(
            f"`evaluate` returned a dict with the numbers {list(numbers)}. Pass one "
            f"of those as `score`; got {name!r}."
        )
    return Score(numbers[matches[0]], name or "score", numbers)


def _as_float(value: Any) -> float | None:
    """The one number in a scalar, a string or a list, or None if there is not one."""
    if isinstance(value, list):
        return _as_float(value[0]) if len(value) == 1 else None
    if isinstance(value, str):
        value = value.removesuffix("%")
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _leaves(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value by its path. A list of numbers is one value."""
    if isinstance(data, Mapping):
        children = [(str(key), data[key]) for key in sorted(data, key=str)]
    elif isinstance(data, list) and any(isinstance(x, Mapping) for x in data):
        children = enumerate(data)
    else:
        yield path, data
        return
    for name, child in children:
        yield from _leaves(child, (*path, name))


def _numbers(data: Any) -> dict[str, float]:
    """The scalars by their paths. Inner lists, as of single examples, are left out."""
    numbers = {}
    for path, leaf in _leaves(data):
        is_in_a_list = any(isinstance(x, int) for x in path[1:])
        is_array = isinstance(leaf, list) or getattr(leaf, "ndim", 0)
        if is_in_a_list or is_array:
            continue
        value = _as_float(leaf)
        if value is not None:
            numbers[_keys.spell(path)] = value
    return numbers


def _ends_with(path: str, name: str) -> bool:
    """Whether `name` is the whole of `path`, or its end after a separator."""
    return path == name or path.endswith(tuple(mark + name for mark in "/.- "))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Compiles the user's --score_pattern, which must have exactly one group."""
    example = r"as in --score_pattern='mean: (\S+)'"
    try:
        compiled = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise ValueError(
            f"--score_pattern is not a regular expression ({error}). Write one, "
            f"{example}."
        ) from None
    if compiled.groups != 1:
        raise ValueError(
            f"--score_pattern needs exactly one group, around the number, {example}; "
            f"got {compiled.groups}."
        )
    return compiled


def from_text(
    output: str, name: str | None, pattern: re.Pattern[str] | None = None
) -> Score:
    """The score in a program's output. With a pattern, `name` is only its label."""
    text = _COLOR.sub("", output).replace("\N{MINUS SIGN}", "-")
    text = "\n".join(text.splitlines())
    structures = list(_printed.structures(text))
    holder = structures[-1] if structures else None
    if pattern is not None:
        value = _by_pattern(text, pattern)
    elif name is not None:
        value, place = _by_name(text, structures, name)
        holder = place.structure or holder
    else:
        value, name = _on_the_last_line(text)
    others = _numbers(holder.data) if holder else {}
    return Score(value, name or "score", others)


def is_mentioned(text: str, name: str | None, pattern: re.Pattern[str] | None) -> bool:
    """Whether the text matches the pattern or, without a pattern, has the name."""
    if pattern is not None:
        return bool(pattern.search(text))
    return name is not None and any(_in_text(_COLOR.sub("", text), (), name))


def _last_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    return [line[-_SHOWN_WIDTH:] for line in lines[-3:]]


def _on_the_last_line(text: str) -> tuple[float, str | None]:
    """The number that is alone on the last line, and any name before it."""
    line = text.strip().rpartition("\n")[2].strip()
    match = _ALONE.fullmatch(line)
    if not match:
        raise ValueError(
            f"The evaluation's last line, {line[-_SHOWN_WIDTH:]!r}, is not one number "
            "or `name: number`. Name the number to read with --score (in Python, "
            "score=)."
        )
    return float(match["number"]), match["name"]


def _by_pattern(text: str, pattern: re.Pattern[str]) -> float:
    """The number in the pattern's group, on which all matches must agree."""
    groups = list(dict.fromkeys(x.strip() for x in pattern.findall(text)))
    if not groups:
        raise NotPrinted(
            "Nothing on the evaluation's standard output matches --score_pattern. Its "
            f"last lines were {_last_lines(text)}."
        )
    for group in groups:
        if not re.fullmatch(_NUMBER, group, re.IGNORECASE):
            raise ValueError(
                f"--score_pattern caught {group[:_SHOWN_WIDTH]!r}, which is not one "
                "number. Put its group around the number alone."
            )
    if len({repr(float(x)) for x in groups}) > 1:
        raise ValueError(
            f"--score_pattern matches different numbers: {groups[-_SHOWN_LINES:]}. "
            "Narrow it, or begin it with (?s).* to take the last."
        )
    return float(groups[0])


def _by_name(
    text: str, structures: Sequence[Printed], name: str
) -> tuple[float, _Place]:
    """The number after the last mention of `name`, and that mention.

    It raises if another mention could be the one that the user means.
    """
    places = _places(text, structures, name)
    if not places:
        raise NotPrinted(
            f"The evaluation printed no {name!r} on its standard output. Check "
            f"--score. Its last lines were {_last_lines(text)}."
        )
    names = sorted({x.name for x in places})
    if len(names) > 1:
        raise ValueError(
            f"{name!r} could be any of {names[:_SHOWN_NAMES]}. Pass one of them as "
            "--score."
        )
    last = places[-1]
    if last.value is None:
        raise ValueError(
            f"The last {name!r} that the evaluation printed is not followed by one "
            f"plain number: {_shown(last)!r}. Print it last, as `{name}: 2.31`, "
            f"{_OR_A_PATTERN}."
        )
    with_digits = [x for x in places if x.has_digits]
    is_unanimous = len({repr(x.value) for x in with_digits}) == 1
    if not (is_unanimous or _stands_alone(last) or _is_a_progress_log(with_digits)):
        lines = list(dict.fromkeys(map(_shown, with_digits)))[-_SHOWN_LINES:]
        raise ValueError(
            f"The evaluation printed different numbers after {name!r}: {lines}. Give "
            f"--score more of the words before the one that you mean, {_OR_A_PATTERN}."
        )
    return last.value, last


def _places(text: str, structures: Sequence[Printed], name: str) -> list[_Place]:
    """The mentions that count, in order. "loss" wins over "val/loss"."""

    def whole_if_any(places: list[_Place]) -> list[_Place]:
        return [x for x in places if x.name == name] or places

    in_dicts = whole_if_any(list(_in_structures(text, structures, name)))
    # Any other dict is text, since one of its strings may be a line of a log.
    holders = {x.start: x.structure for x in in_dicts if x.structure}
    in_text = whole_if_any(list(_in_text(text, list(holders.values()), name)))
    if not in_dicts:
        return in_text
    in_text = [x for x in in_text if x.has_digits]
    places = sorted([*in_dicts, *in_text], key=lambda x: x.start)
    last = places[-1]
    if last.structure and last.line.strip() == text[last.start : last.structure.end]:
        return in_dicts  # A dict with its lines to itself outranks the text before it.
    if last.name == name and _stands_alone(last):
        return [last]
    return places


def _lines_around(text: str, start: int, end: int) -> str:
    """`text[start:end]`, with the rest of its first and last lines."""
    before = text[max(start - _REACH, 0) : start].rpartition("\n")[2]
    after = text[end : end + _REACH].partition("\n")[0]
    return before + text[start:end] + after


def _in_structures(
    text: str, structures: Sequence[Printed], name: str
) -> Iterator[_Place]:
    """The mentions that are keys of the printed dicts."""
    for structure in structures:
        lines = _lines_around(text, structure.start, structure.end)
        for path, leaf in _leaves(structure.data):
            whole = _keys.spell(path)
            if _ends_with(whole, name):
                value = None if isinstance(leaf, bool) else _as_float(leaf)
                has_digits = value is not None or any(map(str.isdigit, str(leaf)))
                yield _Place(
                    whole, value, lines, structure.start, structure, has_digits
                )


def _in_text(text: str, structures: Sequence[Printed], name: str) -> Iterator[_Place]:
    """The mentions outside the dicts. A name may have a prefix, as in "val/loss"."""
    words = r"[ \t]+".join(map(re.escape, name.split()))
    mention = re.compile(rf"(?<![\w./-])([\w./-]*[./-])?{words}(?![\w@]|[./-]\w)")
    starts = [0, *(x.end for x in structures)]
    ends = [*(x.start for x in structures), len(text)]
    for start, end in zip(starts, ends, strict=True):
        for match in mention.finditer(text, start, end):
            line = _lines_around(text, *match.span())
            after = _BETWEEN.match(text, match.end(), end)
            value = None
            if after and _is_plain(after, line):
                value = float(after["number"])
            whole = (match[1] or "") + name
            yield _Place(whole, value, line, match.start(), has_digits=bool(after))


def _is_plain(after: re.Match[str], line: str) -> bool:
    """Whether the number after a name is whole, and the only one that it could mean."""
    rest = after.string[after.end() : after.end() + _REACH].partition("\n")[0]
    if after["list"] and not rest.startswith("]"):
        return False
    if _is_a_row(line) and _NUMBER_IN_A_CELL.search(_ERROR_BAR.sub("", rest)):
        return False
    return not (_GOES_ON.match(rest) or _SECOND_NUMBER.match(rest))


def _is_a_row(line: str) -> bool:
    return line.lstrip().startswith(_TABLE_RULES)


def _stands_alone(place: _Place) -> bool:
    """Whether the line is just `name: number`. An indented line is under a heading."""
    match = _ALONE.fullmatch(place.line.rstrip())
    return match is not None and match["name"] == place.name


def _is_a_progress_log(places: Sequence[_Place]) -> bool:
    """Whether these lines differ only in their numbers, and each has the name once."""
    lines = [x.line for x in places]
    readings = {(x.line, repr(x.value)) for x in places}
    if len(readings) > len(set(lines)):  # A line has the name with two numbers.
        return False
    if any(map(_depends_on_other_lines, places)):
        return False
    wordings = {_words(line) for line in lines}
    variants = {_variant(place) for place in places}
    return len(wordings) == 1 and len(variants) == 1


def _variant(place: _Place) -> str | None:
    """The number in "top 5 accuracy", which is part of the name. A step's is not."""
    lead = place.line.partition(place.name)[0]
    match = _NUMBERED.search(lead)
    if match and not _COUNTER.search(match["word"]):
        return match["number"]
    return None


def _depends_on_other_lines(place: _Place) -> bool:
    """A table's row, or an indented entry, is named by what stands above it."""
    if _is_a_row(place.line):
        return True
    lead = place.line.partition(place.name)[0]
    return not place.structure and bool(_INDENT.fullmatch(lead))


def _words(line: str) -> tuple[str, ...]:
    """The words of a line, without its numbers and their units."""
    return tuple(x for x in _TERM.findall(line) if not _QUANTITY.fullmatch(x))


def _shown(place: _Place) -> str:
    """The part of the line that holds the name."""
    line = " ".join(place.line.split())
    middle = line.rfind(place.name.rpartition("/")[2])
    reach = _SHOWN_WIDTH // 2
    return line[max(middle - reach, 0) : max(middle, 0) + reach]
