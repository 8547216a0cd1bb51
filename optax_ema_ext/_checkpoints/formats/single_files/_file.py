"""What the formats that are a single file have in common."""

import abc
import re

from etils import epath

from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._checkpoints.stored._contents import Contents, Fate, Sink
from optax_ema_ext._util import _messages

_SUFFIX = re.compile(r"\.[a-z]\w*")
_HEAD = 512  # The first bytes of a file, which are enough to show its format.


class SingleFile(Checkpoint):
    """A checkpoint in one file. Any input can be written as such a file.

    Attributes:
      SUFFIX: How its name usually ends.
    """

    SUFFIX: str

    @classmethod
    def recognises(cls, entry: Entry) -> bool:
        """Judges a file by its suffix, or by its first bytes if it has no suffix."""
        if entry.is_dir:
            return False
        suffix = entry.path.suffix.lower()
        if _SUFFIX.fullmatch(suffix):
            return suffix == cls.SUFFIX
        try:
            return cls._starts_like_one(entry.head(_HEAD))
        except (FileNotFoundError, EOFError):  # A live run may have deleted the file.
            return False

    @staticmethod
    @abc.abstractmethod
    def _starts_like_one(head: bytes) -> bool:
        """Whether a file that starts with these bytes is of this format."""

    @staticmethod
    @abc.abstractmethod
    def create(path: epath.Path, contents: Contents, template: Checkpoint) -> Sink:
        """Starts a file of this format. The template may be of any format."""

    def sink(self, path: epath.Path, contents: Contents) -> Sink:
        if not contents.drop_in:
            path = path / f"model{self.SUFFIX}"
        return self.create(path, contents, self)

    def fates(self, contents: Contents) -> dict[str, Fate]:
        return {} if contents.drop_in else {f"model{self.SUFFIX}": Fate.WRITTEN}


def warn_of_texts(contents: Contents, name: str) -> None:
    """Warns if the output has strings, which the format called `name` cannot hold."""
    if contents.texts:
        _messages.warn(
            f"{name} holds no strings, so {_messages.listing(contents.texts)} is left "
            "out."
        )
