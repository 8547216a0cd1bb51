"""Matches globs with an automaton, since a regex backtracks badly on several `**`."""

import functools
import re
from collections.abc import Iterable

_SEGMENTS = "**/"  # As a whole segment, it matches any number of segments, or none.
_WILD = (_SEGMENTS, "**", "*")
_WILD_ACROSS_SLASHES = (_SEGMENTS, "**")
_WILD_INSIDE_A_SEGMENT = ("**", "*")
# A token is "**/" at the start of a segment, or "**", or any one character.
_TOKEN = re.compile(r"(?s)(?<![^/])\*\*/|\*\*|.")


class Glob:
    """Matches the start of a path, and so whole subtrees.

    A state is the number of tokens that have been matched, and 0 is the first.

    Attributes:
      done: The state in which the glob has matched.
      anywhere: The name, if the glob starts with "**/name".
      after: `_after`, with its results cached.
    """

    def __init__(self, text: str) -> None:
        self._tokens = _TOKEN.findall(text.strip("/") + "/")
        self.done = len(self._tokens)
        self.anywhere = self.literal(1) if self._tokens[0] == _SEGMENTS else None
        self.after = functools.cache(self._after)

    def literal(self, state: int) -> str | None:
        """The next segment of the glob, if there is one and it has no wildcard."""
        rest = self._tokens[state:]
        if "/" not in rest:
            return None
        segment = rest[: rest.index("/")]
        if any(token in _WILD for token in segment):
            return None
        return "".join(segment)

    def _skipping(self, states: set[int], *, between_segments: bool) -> set[int]:
        """Adds to `states` the states that follow if wildcards match nothing."""
        skippable = _WILD if between_segments else _WILD_INSIDE_A_SEGMENT
        for state in range(min(states, default=self.done), self.done):
            if state in states and self._tokens[state] in skippable:
                states.add(state + 1)
        return states

    def _after(self, state: int, name: str) -> set[int]:
        """The states that one more key of a path can lead to."""
        states = self._skipping({state}, between_segments=True)
        for char in f"{name}/":
            if self.done in states:
                break
            is_slash = char == "/"
            wildcards = _WILD_ACROSS_SLASHES if is_slash else _WILD
            staying = {n for n in states if self._tokens[n] in wildcards}
            advancing = {n + 1 for n in states if self._tokens[n] == char}
            states = self._skipping(staying | advancing, between_segments=is_slash)
        return {self.done} if self.done in states else states

    def matches(self, names: Iterable[str]) -> bool:
        """Whether the glob matches the path that has these keys, or a prefix of it."""
        states = {0}
        for name in names:
            next_states = set()
            for state in states:
                next_states |= self.after(state, name)
            states = next_states
        return self.done in states
