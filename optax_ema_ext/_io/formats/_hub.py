"""A model on the Hugging Face Hub, as `hf://ORG/NAME[@REVISION]`."""

import glob
import re

from etils import epath

from optax_ema_ext._io import _storage
from optax_ema_ext._io._concurrency import once
from optax_ema_ext._io._contents import FileKind
from optax_ema_ext._io._storage import Entry
from optax_ema_ext._io.formats import _hugging_face, _kinds, _unsupported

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


def _wanted(sizes: dict[str, int]) -> list[str]:
    """The small files, and the weights in the first format that is there."""
    kinds = {k: _kinds.of_file(k.rpartition("/")[2], x) for k, x in sizes.items()}
    small = [name for name, x in kinds.items() if x is FileKind.COMPANION]
    for kind in _hugging_face.FILE_FORMATS:
        if weights := [
            k for k, x in kinds.items() if x is FileKind.WEIGHTS and kind.SUFFIX in k
        ]:
            return small + weights
    return []
