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


class RoleError(ValueError):
    """The roles do not say what to average. Including the `subtrees` would."""

    def __init__(self, message: str, subtrees: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.subtrees = subtrees


class Selection:
    """One checkpoint under some options. All its leaves go by their stored paths."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint, self.options = checkpoint, options

    @once
    def specs(self) -> Mapping[Key, Spec]:
        """The shape of each array, and the dtype that a result has by default."""
        return self.checkpoint.view(self.checkpoint.leaves).specs

    @once
    def paths(self) -> dict[Key, Key]:
        """Maps the leaves under the root to their paths as seen from there."""
        leaves, root = self.checkpoint.leaves, self.options.root
        paths = {k: x for k in leaves if (x := _names.below(k, root)) is not None}
        if all(isinstance(leaves[key].value, str) for key in paths):
            raise ValueError(
                f"{self.checkpoint.path} {_names.no_such_root(leaves, root)}"
            )
        return paths

    @once
    def found_roles(self) -> dict[Key, Role]:
        """The role of every leaf, before any option is applied."""
        leaves = self.checkpoint.leaves
        nodes = _keys.walk(self.checkpoint.tree)
        return _leaf_rules.assign(
            {key: self.specs.get(key) for key in leaves},
            {
                k
                for k, x in self.specs.items()
                if leaves[k].is_number and x.dtype == float
            },
            [tuple(map(str, path)) for path, x in nodes if not isinstance(x, Stored)],
        )

    @once
    def roles(self) -> dict[Key, Role]:
        """The role of every leaf."""
        roles = dict(self.found_roles)
        floats = {key for key, spec in self.specs.items() if spec.is_float}
        inside = {roles[key] for key in self.paths} - {_roles.SCHEDULE_FREE}
        if self.options.root and all(x.kind is Kind.OPTIMIZER for x in inside):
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
        return {x for glob in self.options.exclude for x in self._leaves_matching(glob)}

    def _leaves_matching(self, glob: str) -> list[Key]:
        pattern = _globs.Glob(glob.replace(".", "/"))
        return [k for k in self.checkpoint.leaves if pattern.matches(_names.parts(k))]

    @once
    def file_fates(self) -> dict[str, Fate]:
        """The files that globs overrule. A glob that has no effect is an error."""
        fates, options = {}, self.options
        for flag, globs, fate in (
            ("include", options.include, Fate.COPIED),
            ("exclude", options.exclude, Fate.LEFT_OUT),
        ):
            for glob in globs:
                specs = [self.specs.get(key) for key in self._leaves_matching(glob)]
                if any(flag == "exclude" or (x and x.is_float) for x in specs):
                    continue
                pattern = _globs.Glob(glob)
                names = [k for k in self._side_files() if pattern.matches(k.split("/"))]
                if not names:
                    raise self._no_match(f"--{flag}={glob}", glob, bool(specs))
                fates |= dict.fromkeys(names, fate)
        return fates

    def _side_files(self) -> list[str]:
        files = self.checkpoint.files
        return [name for name, x in files.items() if x.kind is not FileKind.STORE]

    def _no_match(self, flag: str, glob: str, has_integers: bool) -> ValueError:
        if has_integers:
            return ValueError(
                f"{flag} matches no floating-point leaf, and nothing else can be "
                "averaged. Leave it out."
            )
        paths = list(map(_names.parts, self.checkpoint.leaves))
        known = {_keys.spell(x[: n + 1]) for x in paths for n in range(len(x))}
        known |= {f"**/{name}" for path in paths for name in path[1:]}
        nearest = _messages.nearest(glob, [*known, *self._side_files()])
        return ValueError(
            f"{flag} matches no leaf and no file of {self.checkpoint.path}. Did you "
            f"mean {nearest!r}? A glob starts at the top, as the paths in `info` do."
        )

    @once
    def weights(self) -> dict[Key, Spec]:
        """The leaves to average. It raises if there are none, or a role is unclear."""
        _, roles = self.file_fates, {key: self.roles[key] for key in self.paths}
        if unclear := {k: x for k, x in roles.items() if x.kind is Kind.UNCLEAR}:
            floats = (
                k for k, x in self.specs.items() if x.is_float and k not in unclear
            )
            names = _names.subtrees(
                map(_names.parts, unclear), map(_names.parts, floats)
            )
            raise RoleError(
                f"It is unclear whether {', '.join(map(repr, names[:6]))} in "
                f"{self.checkpoint.path} should be averaged: "
                f"{unclear[min(unclear)].reason}. Pass --include={names[0]} to average "
                f"it, or --exclude={names[0]} to copy it from the last input (in "
                "Python, include= or exclude=).",
                subtrees=names,
            )
        found = {k: self.specs[k] for k, x in roles.items() if x.kind is Kind.WEIGHT}
        if not found:
            floats = [k for k, x in self.specs.items() if x.is_float and k in roles]
            raise RoleError(
                f"{self.checkpoint.path} has no weights to average; it holds "
                f"{_messages.listing(roles)}. `info` shows the role of each; check "
                f"the root, and {_FLAGS}.",
                subtrees=self.subtrees(floats),
            )
        return found

    @once
    def constants(self) -> dict[Key, str]:
        """The leaves that must be equal in all inputs, and what each one holds."""
        fixed = _roles.CODES, _roles.LORA_SCALE, _roles.NORMALIZATION
        found = {k: self.roles[k].reason for k in self.paths if self.roles[k] in fixed}
        narrow = [key for key, x in self.weights.items() if x.dtype.itemsize == 1]
        return found | dict.fromkeys(narrow, _roles.CODES.reason)

    @property
    def codes(self) -> set[Key]:
        return {key for key, x in self.constants.items() if x == _roles.CODES.reason}

    @once
    def settings(self) -> dict[Key, Any]:
        return _sameness.settings(self.checkpoint)

    def kept(self, *, whole: bool = False, optimizer: bool = True) -> list[Key]:
        """The leaves of a plain result; with `whole`, those of a drop-in output."""
        optimizer = optimizer and (whole or self.options.root is not None)
        keys = self.checkpoint.leaves if whole else self.paths
        return [
            k for k in keys if optimizer or self.roles[k].kind is not Kind.OPTIMIZER
        ]

    def subtrees(self, keys: Collection[Key]) -> list[str]:
        """Names these leaves briefly, by paths that serve as globs."""
        others = self.checkpoint.leaves.keys() - set(keys)
        return _names.subtrees(map(_names.parts, keys), map(_names.parts, others))
