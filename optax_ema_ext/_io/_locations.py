"""Paths as users give them: local ones, and URLs such as `gs://bucket/run`."""

import os

from etils import epath

Location = str | os.PathLike[str]


def is_remote(path: Location) -> bool:
    return "://" in os.fspath(path)


def locate(path: Location) -> epath.Path:
    """An absolute path. A URL stays as it is: `resolve` would make it local."""
    found = epath.Path(path)
    return found if is_remote(found) else found.expanduser().resolve()
