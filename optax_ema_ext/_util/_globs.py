"""Matches globs with an automaton, since a regex backtracks badly on several `**`."""

import functools
import re
from collections.abc import Iterable

_SEGMENTS = "**/"  # As a whole segment: any number of them, or none.
_WILD = (_SEGMENTS, "**", "*")


class Glob:
    """Matches the start of a path, and so whole subtrees.

    A state is the number of tokens that have been matched, and 0 is the first.

    Attributes:
      done: The state in which the glob has matched.
      anywhere: The name, if the glob starts with "**/name".
    """

    def __init__(self, text: str) -> None:
        self._tokens = re.findall(r"(?s)(?<![^/])\*\*/|\*\*|.", text.strip("/") + "/")
        self.done = len(self._tokens)
        self.anywhere = self.literal(1) if self._tokens[0] == _SEGMENTS else None
        self.after = functools.cache(self._after)

    def literal(self, state: int) -> str | None:
        """The one segment that can come next, if there is only one."""
        rest = self._tokens[state:]
        segment = rest[: rest.index("/")] if "/" in rest else ["*"]
        return None if set(segment) & set(_WILD) else "".join(segment)

    def _skipping(self, states: set[int], *, between_segments: bool) -> set[int]:
        """`states`, and those that follow if wildcards match nothing."""
        skippable = _WILD if between_segments else _WILD[1:]
        for n in range(min(states, default=self.done), self.done):
            if n in states and self._tokens[n] in skippable:
                states.add(n + 1)
        return states

    def _after(self, state: int, name: str) -> set[int]:
        """The states that one more key of a path can lead to."""
        states = self._skipping({state}, between_segments=True)
        for char in f"{name}/":
            if self.done in states:
                break
            stay = _WILD[:2] if char == "/" else _WILD
            states = {n for n in states if self._tokens[n] in stay} | {
                n + 1 for n in states if self._tokens[n] == char
            }
            states = self._skipping(states, between_segments=char == "/")
        return {self.done} if self.done in states else states

    def matches(self, names: Iterable[str]) -> bool:
        states = {0}
        for name in names:
            states = {new for state in states for new in self.after(state, name)}
        return self.done in states
