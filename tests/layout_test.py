"""Imports point one way."""

import ast
import functools
import pathlib
import sys

from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, stored

ROOT = pathlib.Path(oe.__file__).parent
LAYERS = [
    "_state", "_tree", "_averaging", "schedules", "_transforms", "_stateless", "compat",
    "_access", "_nnx", "_version", "_io", "posthoc", "_loading", "__init__", "_cli",
    "__main__",
]  # fmt: skip


def imports(path):
    """The dotted name of everything that a file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(path):
    """The files of this package that a file imports."""
    for package, *parts in (name.split(".") for name in imports(path)):
        if package == "optax_ema_ext":
            stems = [ROOT.joinpath(*parts[:n]) for n in range(len(parts), 0, -1)]
            files = [
                x for s in stems for x in (s.with_suffix(".py"), s / "__init__.py")
            ]
            yield next(x for x in files if x.exists())


@functools.cache
def reached(path):
    """Everything that a file imports, through the package's other files too."""
    inner = map(reached, set(own_imports(path)))  # A cycle is a RecursionError.
    return set(imports(path)).union(*inner)


def layer(path):
    return LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))


class LayoutTest(common.TestCase):
    def test_no_module_imports_a_later_layer(self):
        for path in ROOT.rglob("*.py"):
            for other in own_imports(path):
                self.assertLessEqual(layer(other), layer(path), (path, other))

    def test_no_module_imports_another_librarys_internals(self):
        for path in ROOT.rglob("*.py"):
            foreign = [x for x in imports(path) if not x.startswith("optax_ema_ext")]
            self.assertEmpty([x for x in foreign if "._" in x], path)

    def test_the_engine_and_the_formats_do_not_know_each_other(self):
        for folder, other in (("engine", "formats"), ("formats", "engine")):
            for path in ROOT.glob(f"_io/{folder}/*.py"):
                self.assertEmpty(
                    [x for x in reached(path) if f"_io.{other}" in x], path
                )

    def test_the_history_does_not_know_the_search(self):
        for path in ROOT.glob("posthoc/_history/*.py"):
            self.assertEmpty([x for x in reached(path) if "_searching" in x], path)

    def test_the_command_uses_only_public_names(self):
        """It also needs `Team`, `_installation` and `_messages`."""
        for path in ROOT.glob("_cli/*.py"):
            own = [x for x in imports(path) if x.startswith("optax_ema_ext.")]
            own = [
                x
                for x in own
                if not x.endswith((".Team", "._installation", "._messages"))
            ]
            self.assertEmpty([x for x in own if "._" in x and "._cli" not in x], path)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Attribute) and node.attr != "_exit":  # Of `os`.
                    self.assertNotRegex(node.attr, "^_[a-z]", path)

    def test_the_kernel_does_not_call_flax(self):
        """It reaches Flax only through `_tree`, which hides it."""
        for path in ROOT.glob("_averaging/*.py"):
            self.assertEmpty([x for x in imports(path) if x.startswith("flax")], path)
            self.assertLessEqual({layer(x) for x in own_imports(path)}, {0, 1, 2})

    def loaded(self, code):
        """The modules that a new interpreter has after running `code`."""
        code = f"import sys\ntry:\n  {code}\nfinally:\n  print('', *sys.modules)"
        result = common.run(sys.executable, "-c", code)
        self.assertEqual(result.returncode, 0, result.stderr)
        return set(result.stdout.splitlines()[-1].split())

    def command(self, *words):
        argv = ["optax-ema", *map(str, words)]
        return self.loaded(
            f"sys.argv = {argv}; import optax_ema_ext._cli as c; c.run()"
        )

    def test_help_loads_no_array_library(self):
        self.assertNotIn("numpy", self.command("--help"))

    @parameterized.parameters("orbax", "sharded")
    def test_an_average_loads_neither_jax_nor_orbax(self, kind):
        folder = self.folder()
        stored.run(folder / "run", kind, {n: stored.level(n) for n in (1, 2)})
        found = self.command(
            "average", folder / "run", "--last=2", f"--output={folder}/o"
        )
        self.assertIn("numpy", found)
        self.assertNoCommonElements(found, {"jax", "flax", "optax", "orbax"})

    def test_every_public_name_loads(self):
        self.assertContainsSubset(oe.__all__, dir(oe))
        self.assertTrue(all(getattr(oe, name) for name in oe.__all__))
        self.assertFalse(hasattr(oe, "jax"))


if __name__ == "__main__":
    absltest.main()
