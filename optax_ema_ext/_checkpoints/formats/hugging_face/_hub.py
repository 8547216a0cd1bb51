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
    """A model that is downloaded to the Hub's cache only when it is first used."""

    def __init__(self, path: epath.Path) -> None:
        url = _URL.fullmatch(str(path))
        if not url:
            raise ValueError(
                f"Expected hf://ORG/NAME or hf://ORG/NAME@REVISION; got {path}."
            )
        self.path = path
        self._name, self._revision = url.groups()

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
            names = _wanted(sizes)
            folder = None
            if names:
                folder = huggingface_hub.snapshot_download(
                    self._name,
                    revision=info.sha,
                    allow_patterns=[glob.escape(name) for name in names],
                )
        except Exception as error:  # The HTTP client's errors share no base class.
            raise OSError(
                f"Could not fetch {self.path}. Check its name and revision, your "
                f"connection, and `hf auth login` if it is private. {error}"
            ) from error
        if folder is None:
            raise _unsupported.error(self.path, sizes)
        local = epath.Path(folder)
        return _storage.look_up(local) or Entry(local, is_dir=True)

    def saved_at(self) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The time is unknown, since the files have the times of their download."""


def _wanted(sizes: dict[str, int]) -> list[str]:
    """The small files, and the model's weights in the first format that is there."""
    sizes_by_path = {tuple(name.split("/")): size for name, size in sizes.items()}
    top = _listed(epath.Path(), _keys.nest(sizes_by_path))
    kinds = {name: _kinds.of_path(top, name, 0) for name in sizes}
    small = [name for name, kind in kinds.items() if kind is FileKind.COMPANION]
    components = {prefix for prefix, _ in _hugging_face.components(top)}
    weights = [
        name
        for name, kind in kinds.items()
        if kind is FileKind.WEIGHTS and _folder_of(name) in components
    ]
    for file_format in _hugging_face.FILE_FORMATS:
        chosen = _of_default_models(weights, file_format.SUFFIX)
        if chosen:
            return small + chosen
    return []


def _folder_of(path: str) -> str:
    """The folder of a relative path, with a final "/"; or "" for the top."""
    folder, slash, _ = path.rpartition("/")
    return folder + slash


def _of_default_models(weights: list[str], suffix: str) -> list[str]:
    """The weight files and indexes of one format, without those of the variants."""
    files = [name for name in weights if suffix in name]
    models = {name: _hugging_face.model_of(name, suffix) for name in files}
    defaults = _hugging_face.without_variants(models.values())
    return [name for name, model in models.items() if model in defaults]


def _listed(path: epath.Path, sizes: Any) -> Entry:
    """The entry that a download would give, from nested dicts of the files' sizes."""
    if not isinstance(sizes, dict):
        return Entry(path, is_dir=False, size=sizes)
    folder = Entry(path, is_dir=True)
    children = {name: _listed(path / name, inner) for name, inner in sizes.items()}
    vars(folder)["children"] = children  # With its cache filled, no folder is listed.
    return folder
