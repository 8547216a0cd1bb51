"""Whether checkpoints are of one model, by their configs, headers and metadata.

A difference that `_BREAKING` lists is an error, bookkeeping is ignored, and any other
difference is a warning. Arrays that describe a model are compared as they are read.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from optax_ema_ext._checkpoints import _vocabulary
from optax_ema_ext._checkpoints.storage._storage import Entry
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._util import _keys, _messages
from optax_ema_ext._util._keys import Key

# The settings with which the same arrays mean something else, and why.
_BREAKING = {
    _vocabulary.LORA_SCALE_SETTING: (
        "their updates have different scales. Merge each adapter into its model first"
    ),
    _vocabulary.TOKEN_SETTING: (
        "a row of their weights stands for different tokens or labels"
    ),
    _vocabulary.NORMALIZATION_SETTING: "they normalize their data differently",
    _vocabulary.ARCHITECTURE_SETTING: "their arrays compute different things",
}
_MOST_NAMED = 12  # The most settings that a warning names.


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:8]


@functools.lru_cache(2)  # The inputs mostly have equal files, which are slow to parse.
def _tokens(name: str, data: bytes) -> dict[str, Any]:
    """What gives each token its number, without settings such as padding."""
    tokens: Any = data
    if name.endswith(".txt"):
        tokens = data.split()
    elif name.endswith(".json"):
        tokens = json.loads(data)
    added = []
    if isinstance(tokens, dict) and isinstance(tokens.get("model"), dict):
        added = tokens.get("added_tokens") or []
        tokens = tokens["model"].get("vocab")
    text = json.dumps(tokens, sort_keys=True, default=repr)
    return {
        "vocabulary": _short_hash(text.encode()),
        "added_tokens": {str(token.get("id")): token.get("content") for token in added},
    }


def _content(checkpoint: Checkpoint, name: str, file: Entry) -> Any:
    """What a file says about the model, or None if it says nothing."""
    if _vocabulary.TOKENIZER_FILE.fullmatch(file.path.name):
        return _tokens(file.path.name, file.read_bytes())
    if file.path.name in ("config.json", "adapter_config.json"):
        return checkpoint.read_json(name, dict)
    is_config = _vocabulary.CONFIG_FILE.fullmatch(name)
    if not (is_config or _vocabulary.STATISTICS_FILE.fullmatch(name)):
        return None
    data = file.read_bytes()
    try:
        return json.loads(data)
    except ValueError:
        return _short_hash(data)


def settings(checkpoint: Checkpoint) -> dict[Key, Any]:
    """Each setting of the model, by a path such as ("config.json", "n_head")."""
    by_place = dict(checkpoint.settings())
    with checkpoint.reading("its list of files"):
        files = checkpoint.side_files()
    for name, file in files.items():
        with checkpoint.reading(name):
            content = _content(checkpoint, name, file)
        if content is not None:
            by_place[name] = content
    return _comparable(by_place)


def _comparable(by_place: dict[str, Any]) -> dict[Key, Any]:
    """Flattens settings, drops the values that say nothing, and sorts the sets."""
    flat = {}
    for path, value in _keys.walk(by_place, lists=False):
        if path:
            flat[tuple(map(str, path))] = value
    for key, value in list(flat.items()):
        # "LABEL_0" is what transformers calls a label with no name.
        if value == {} or re.fullmatch(r"LABEL_\d+", str(value)):
            del flat[key]
        elif key[-1].endswith("_modules") and isinstance(value, list):
            flat[key] = sorted(map(str, value))  # PEFT saves these sets in any order.
    return flat


def _differences(a: Mapping[Key, Any], b: Mapping[Key, Any]) -> Iterator[Key]:
    """The settings that differ. Only a LoRA scale counts if one side lacks it."""
    for key in sorted(a.keys() | b.keys()):
        if key in a and key in b:
            if a[key] != b[key] and repr(a[key]) != repr(b[key]):  # NaN equals NaN.
                yield key
        elif (a.get(key) or b.get(key)) and _is_a_lora_scale(key):
            yield key


def _is_a_lora_scale(key: Key) -> bool:
    return bool(_vocabulary.LORA_SCALE_SETTING.search(_keys.spell(key)))


def _harm(key: Key) -> str | None:
    """Why inputs that differ in this setting must not be averaged, if that is so."""
    path = _keys.spell(key)
    for names, harm in _BREAKING.items():
        if names.search(path):
            return harm
    return None


def _is_incidental(key: Key) -> bool:
    """Whether a setting is bookkeeping, such as a date or a path."""
    return any(map(_vocabulary.INCIDENTAL_SETTING.fullmatch, _keys.segments(key[1:])))


def check(inputs: Mapping[epath.Path, Mapping[Key, Any]], *, strict: bool) -> None:
    """Compares the `settings` of each input with those of the last."""
    *earlier, (last_path, last_settings) = inputs.items()
    differing: dict[str, epath.Path] = {}  # The first input with each difference.
    for path, its_settings in earlier:
        for key in _differences(its_settings, last_settings):
            harm = _harm(key)
            if harm and strict:
                name = f"{'.'.join(key[1:])} in {key[0]}".removeprefix(" in ")
                raise ValueError(
                    f"The inputs are not the same model: {name} is "
                    f"{its_settings.get(key)!r:.60} in {path}, and "
                    f"{last_settings.get(key)!r:.60} in {last_path}, so {harm}. To "
                    "average them anyway, pass --nostrict (strict=False)."
                )
            if harm or not _is_incidental(key):
                short_name = " in ".join(reversed(key[:2]))  # As "r in config.json".
                differing.setdefault(short_name, path)
    if differing:
        first_path = next(iter(differing.values()))
        names = ", ".join(list(differing)[:_MOST_NAMED])
        _messages.warn(
            f"The inputs may not be the same model: {first_path} and {last_path} "
            f"differ in {names}. The result takes these from the last input."
        )
