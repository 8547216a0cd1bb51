"""A model on the Hugging Face Hub, as `hf://ORG/NAME[@REVISION]`."""

import glob
import re
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints.formats import _kinds, _unsupported
from optax_ema_ext._checkpoints.formats.hugging_face import _hugging_face
from optax_ema_ext._checkpoints.storage import _storage
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._contents import FileKind
from optax_ema_ext._util import _keys

_URL = re.compile(r"hf://([^/@]+(?:/[^/@]+)?)(?:@(.+))?")


class Hub(_hugging_face.Folder):
    """It is downloaded to the Hub's cache on first use, so an unused step never is."""

    def __init__(self, path: epath.Path) -> None:
        if not (url := _URL.fullmatch(str(path))):
            raise ValueError(
                f"Expected hf://ORG/NAME or hf://ORG/NAME@REVISION; got {path}."
            )
        self.path, (self._name, self._revision) = path, url.groups()

    @once
    def entry(self) -> Entry:  # pyright: ignore[reportIncompatibleVariableOverride]
        try:
            import huggingface_hub
        except ImportError as error:
            raise ImportError(
                f"{self.path} needs huggingface_hub. Run `pip install "
                "huggingface_hub`, or install this package with its `hub` extra."
            ) from error
        try:
            info = huggingface_hub.model_info(
                self._name, revision=self._revision, files_metadata=True
            )
            sizes = {x.rfilename: x.size or 0 for x in info.siblings or ()}
            folder = None
            if names := _wanted(sizes):
                folder = huggingface_hub.snapshot_download(
                    self._name,
                    revision=info.sha,
                    allow_patterns=[*map(glob.escape, names)],
                )
        except Exception as error:  # Its HTTP client's errors share no base class.
            raise OSError(
                f"Could not fetch {self.path}. Check its name and revision, your "
                f"connection, and `hf auth login` if it is private. {error}"
            ) from error
        if folder is None:
            raise _unsupported.error(self.path, sizes)
        return _storage.look_up(epath.Path(folder)) or Entry(epath.Path(folder), True)

    def saved_at(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """Its files have the times of their download."""


def _wanted(sizes: dict[str, int]) -> list[str]:
    """The small files, and the model's weights in the first format that is there."""
    top = _listed(
        epath.Path(), _keys.nest({(*k.split("/"),): x for k, x in sizes.items()})
    )
    names = {name: _kinds.of_path(top, name, 0) for name in sizes}
    small = [name for name, kind in names.items() if kind is FileKind.COMPANION]
    folders = {x for x, _ in _hugging_face.components(top)}
    weights = [
        name
        for name, kind in names.items()
        if kind is FileKind.WEIGHTS and name[: name.rfind("/") + 1] in folders
    ]
    for kind in _hugging_face.FILE_FORMATS:
        models = {
            x: _hugging_face.model_of(x, kind.SUFFIX)
            for x in weights
            if kind.SUFFIX in x
        }
        if defaults := _hugging_face.without_variants(models.values()):
            return small + [name for name, model in models.items() if model in defaults]
    return []


def _listed(path: epath.Path, sizes: Any) -> Entry:
    """The entry that a download would give, from nested dicts of the files' sizes."""
    if not isinstance(sizes, dict):
        return Entry(path, False, sizes)
    folder = Entry(path, True)
    vars(folder)["children"] = {k: _listed(path / k, x) for k, x in sizes.items()}
    return folder
