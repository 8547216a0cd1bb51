"""The part of a checkpoint that the user asks for, with the roles as overruled."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from optax_ema_ext._checkpoints.rules import _leaf_rules, _roles, _sameness
from optax_ema_ext._checkpoints.rules._options import Options
from optax_ema_ext._checkpoints.rules._roles import Kind, Role
from optax_ema_ext._checkpoints.storage._concurrency import once
from optax_ema_ext._checkpoints.stored import _names
from optax_ema_ext._checkpoints.stored._checkpoint import Checkpoint
from optax_ema_ext._checkpoints.stored._contents import Fate, FileKind
from optax_ema_ext._checkpoints.stored._leaves import Spec, Stored
from optax_ema_ext._util import _globs, _keys, _messages
from optax_ema_ext._util._keys import Key

_FLAGS = "--include or --exclude (in Python, include= or exclude=)"
_MOST_NAMED = 6  # The most unclear subtrees that an error names.


class RoleError(ValueError):
    """The roles do not say what to average. Including the `subtrees` would."""

    def __init__(self, message: str, subtrees: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.subtrees = subtrees


class Selection:
    """One checkpoint under some options. All its leaves go by their stored paths."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint
        self.options = options

    @once
    def specs(self) -> Mapping[Key, Spec]:
        """The shape of each array, and the dtype that a result has by default."""
        return self.checkpoint.view(self.checkpoint.leaves).specs

    @once
    def paths(self) -> dict[Key, Key]:
        """Maps the leaves under the root to their paths as seen from there."""
        leaves = self.checkpoint.leaves
        root = self.options.root
        paths = {}
        for key in leaves:
            path = _names.below(key, root)
            if path is not None:
                paths[key] = path
        if all(isinstance(leaves[key].value, str) for key in paths):
            raise ValueError(
                f"{self.checkpoint.path} {_names.no_such_root(leaves, root)}"
            )
        return paths

    @once
    def found_roles(self) -> dict[Key, Role]:
        """The role of every leaf, before any option is applied."""
        leaves = self.checkpoint.leaves
        specs = {key: self.specs.get(key) for key in leaves}
        python_floats = set()
        for key, spec in self.specs.items():
            if leaves[key].is_number and spec.dtype == float:
                python_floats.add(key)
        empty_nodes = []
        for path, node in _keys.walk(self.checkpoint.tree):
            if not isinstance(node, Stored):
                empty_nodes.append(tuple(map(str, path)))
        return _leaf_rules.assign(specs, python_floats, empty_nodes)

    @once
    def roles(self) -> dict[Key, Role]:
        """The role of every leaf, after the root and the globs have overruled some."""
        roles = dict(self.found_roles)
        floats = self._floats()
        under_root = {roles[key] for key in self.paths} - {_roles.SCHEDULE_FREE}
        is_all_optimizer = all(role.kind is Kind.OPTIMIZER for role in under_root)
        if self.options.root and is_all_optimizer:
            for key in floats & self.paths.keys():
                roles[key] = Role(Kind.WEIGHT, "the root points at it")
        for glob in self.options.include:
            for key in floats.intersection(self._leaves_matching(glob)):
                roles[key] = Role(Kind.WEIGHT, f"--include={glob}")
        for glob in self.options.exclude:
            for key in self._leaves_matching(glob):
                is_optimizers = self.found_roles[key].kind is Kind.OPTIMIZER
                kind = Kind.OPTIMIZER if is_optimizers else Kind.STATE
                roles[key] = Role(kind, f"--exclude={glob}")
        return roles

    @once
    def excluded(self) -> set[Key]:
        """The leaves that a glob of `exclude` matches."""
        excluded = set()
        for glob in self.options.exclude:
            excluded.update(self._leaves_matching(glob))
        return excluded

    @once
    def included(self) -> set[Key]:
        """The leaves that a glob of `include` matches."""
        included = set()
        for glob in self.options.include:
            included.update(self._leaves_matching(glob))
        return included

    def require_globs_of_leaves(self) -> None:
        """Raises if a glob matches no leaf, for an output that has no side files."""
        for flag in ("include", "exclude"):
            for glob in getattr(self.options, flag):
                if not self._leaves_matching(glob):
                    raise self._no_match(f"--{flag}", glob)

    def _leaves_matching(self, glob: str) -> list[Key]:
        pattern = _globs.Glob(glob.replace(".", "/"))
        return [k for k in self.checkpoint.leaves if pattern.matches(_names.parts(k))]

    @once
    def file_fates(self) -> dict[str, Fate]:
        """The files that globs overrule. A glob that matches nothing is an error."""
        fates = {}
        for glob in self.options.include:
            if not self._matches_a_float(glob):
                names = self._files_matching("--include", glob)
                fates |= dict.fromkeys(names, Fate.COPIED)
        for glob in self.options.exclude:
            if not self._leaves_matching(glob):
                names = self._files_matching("--exclude", glob)
                fates |= dict.fromkeys(names, Fate.LEFT_OUT)
        return fates

    def _floats(self) -> set[Key]:
        return {key for key, spec in self.specs.items() if spec.is_float}

    def _matches_a_float(self, glob: str) -> bool:
        return not self._floats().isdisjoint(self._leaves_matching(glob))

    def _files_matching(self, flag: str, glob: str) -> list[str]:
        """The side files that a glob matches. It must match a file or a leaf."""
        pattern = _globs.Glob(glob)
        names = [
            name for name in self._side_files() if pattern.matches(name.split("/"))
        ]
        if not (names or self._leaves_matching(glob)):
            raise self._no_match(flag, glob)
        return names

    def _side_files(self) -> list[str]:
        files = self.checkpoint.files
        return [name for name, x in files.items() if x.kind is not FileKind.STORE]

    def _refuse_to_average_integers(self) -> None:
        for glob in self.options.include:
            if self._matches_a_float(glob) or self._files_matching("--include", glob):
                continue
            raise ValueError(
                f"--include={glob} matches no floating-point leaf, and nothing else "
                "can be averaged. Leave it out."
            )

    def _no_match(self, flag: str, glob: str) -> ValueError:
        valid_globs = set()
        for path in map(_names.parts, self.checkpoint.leaves):
            for depth in range(1, len(path) + 1):
                valid_globs.add(_keys.spell(path[:depth]))
            valid_globs.update(f"**/{name}" for name in path[1:])
        nearest = _messages.nearest(glob, [*valid_globs, *self._side_files()])
        return ValueError(
            f"{flag}={glob} matches no leaf and no file of {self.checkpoint.path}. Did "
            f"you mean {nearest!r}? A glob starts at the top, as paths in `info` do."
        )

    @once
    def weights(self) -> dict[Key, Spec]:
        """The leaves to average. It raises if there are none, or a role is unclear."""
        _ = self.file_fates  # A glob that has no effect is reported first.
        self._refuse_to_average_integers()
        roles = {key: self.roles[key] for key in self.paths}
        unclear = {
            key: role for key, role in roles.items() if role.kind is Kind.UNCLEAR
        }
        if unclear:
            raise self._unclear_error(unclear)
        keys = [key for key, role in roles.items() if role.kind is Kind.WEIGHT]
        if not keys:
            raise RoleError(
                f"{self.checkpoint.path} has no weights to average; it holds "
                f"{_messages.listing(roles)}. `info` shows the role of each; check "
                f"the root, and {_FLAGS}.",
                subtrees=self.subtrees(self._floats() & roles.keys()),
            )
        return {key: self.specs[key] for key in keys}

    def _unclear_error(self, unclear: Mapping[Key, Role]) -> RoleError:
        clear = self._floats() - unclear.keys()
        names = _names.subtrees(map(_names.parts, unclear), map(_names.parts, clear))
        return RoleError(
            f"It is unclear whether {', '.join(map(repr, names[:_MOST_NAMED]))} in "
            f"{self.checkpoint.path} should be averaged: "
            f"{unclear[min(unclear)].reason}. Pass --include={names[0]} to average "
            f"it, or --exclude={names[0]} to copy it from the last input (in "
            "Python, include= or exclude=).",
            subtrees=names,
        )

    @once
    def constants(self) -> dict[Key, str]:
        """The leaves that must be equal in all inputs, and what each leaf holds."""
        constants = {}
        for key in self.paths:
            role = self.roles[key]
            if role in (_roles.CODES, _roles.LORA_SCALE, _roles.NORMALIZATION):
                constants[key] = role.reason
        for key, spec in self.weights.items():
            if spec.dtype.itemsize == 1:  # Floats of 8 bits are quantized too.
                constants[key] = _roles.CODES.reason
        return constants

    @property
    def codes(self) -> set[Key]:
        """The leaves that hold quantized codes."""
        return {key for key, x in self.constants.items() if x == _roles.CODES.reason}

    @once
    def settings(self) -> dict[Key, Any]:
        return _sameness.settings(self.checkpoint)

    def kept(self, *, whole: bool = False, optimizer: bool = True) -> list[Key]:
        """The leaves of a plain result; with `whole`, those of a drop-in output."""
        keys = self.checkpoint.leaves if whole else self.paths
        may_keep_optimizer = whole or self.options.root is not None
        if optimizer and may_keep_optimizer:
            return list(keys)
        return [key for key in keys if self.roles[key].kind is not Kind.OPTIMIZER]

    def subtrees(self, keys: Collection[Key]) -> list[str]:
        """Names these leaves briefly, by paths that serve as globs."""
        others = self.checkpoint.leaves.keys() - set(keys)
        return _names.subtrees(map(_names.parts, keys), map(_names.parts, others))
