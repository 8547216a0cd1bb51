"""Finds the JSON, and the printed dicts, in a program's output."""

import ast
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

# A quoted string is one token, so that the brackets in it do not count.
_TOKEN = re.compile(r""""(?:[^"\\\n]|\\.)*"|(?<!\w)'(?:[^'\\\n]|\\.)*'|[][{}]""")
_HOLDS_A_DICT = re.compile(r"[\s\[]*\{")
# The calls by which libraries print one number, as in "np.float64(2.31)".
_SCALAR = re.compile(r"tensor|(device)?array|b?(float|u?int)\d*", re.IGNORECASE)
_FAILURES = ValueError, SyntaxError, RecursionError, MemoryError


class Printed(NamedTuple):
    """A dict, or a list of dicts, and where it stands in the output."""

    data: Any
    start: int
    end: int


def structures(text: str) -> Iterator[Printed]:
    """The outermost dicts and lists of dicts that can be parsed whole, in order."""
    for start, end in _outermost_brackets(text):
        if _HOLDS_A_DICT.match(text, start):
            with contextlib.suppress(*_FAILURES):
                yield Printed(_parse(text[start:end]), start, end)


def _outermost_brackets(text: str) -> list[tuple[int, int]]:
    """The span of each outermost pair of brackets. A lone bracket is ignored."""
    opened: list[int] = []
    spans: list[tuple[int, int]] = []
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            opened.append(token.start())
        elif opened and text[opened[-1]] + token[0] in ("[]", "{}"):
            start = opened.pop()
            while spans and spans[-1][0] > start:
                spans.pop()
            spans.append((start, token.end()))
    return spans


def _parse(source: str) -> Any:
    """Reads JSON, or else what Python's `print` writes."""
    try:
        return json.loads(source)
    except ValueError:
        return _value(ast.parse(source, mode="eval").body)


def _value(node: ast.expr) -> Any:
    """What Python printed, as plain data. Anything else stays as its text."""
    match node:
        case ast.Constant():
            return node.value
        case ast.Dict():
            items = zip(node.keys, node.values, strict=True)
            return {str(_value(key)): _value(x) for key, x in items if key}
        case ast.List() | ast.Tuple():
            return [_value(x) for x in node.elts]
        case ast.Call(args=[first, *_]) if _wraps_a_number(node):
            return _value(first)
        case ast.Call(args=[*_, ast.Dict() as last]):  # Such as a defaultdict.
            return _value(last)
    return ast.unparse(node)  # "-2.5" and "nan" are read as numbers from here.


def _wraps_a_number(call: ast.Call) -> bool:
    return bool(_SCALAR.fullmatch(ast.unparse(call.func).rpartition(".")[2]))
