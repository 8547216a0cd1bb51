"""Imports point one way, in every folder."""

import ast
import collections
import functools
import graphlib
import pathlib
import sys

from absl.testing import absltest, parameterized

import optax_ema_ext as oe
from tests import common, stored

ROOT = pathlib.Path(oe.__file__).parent
CHECKPOINT_TOOL = "_checkpoints", "_cli", "posthoc", "__init__.py", "__main__.py"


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


def graph_of(folder):
    """For each file and subfolder of a folder, those of the others that it imports."""
    graph = collections.defaultdict(set)
    for path in folder.rglob("*.py"):
        for other in own_imports(path):
            if folder in other.parents:
                ends = [x.relative_to(folder).parts[0] for x in (path, other)]
                graph[ends[0]] |= {ends[1]} - {ends[0]}
    return graph


class LayoutTest(common.TestCase):
    def assert_does_not_import(self, files, *names):
        paths = list(ROOT.glob(files))
        self.assertNotEmpty(paths)
        for path in paths:
            for name in names:
                self.assertEmpty([x for x in reached(path) if name in x], path)

    def test_no_folder_has_a_cycle(self):
        for init in ROOT.rglob("__init__.py"):
            with self.subTest(init.parent.name):
                graph = graph_of(init.parent)
                order = graphlib.TopologicalSorter(
                    graph
                ).static_order()  # Or it raises.
                self.assertContainsSubset(graph, list(order))

    def test_the_training_side_does_not_import_the_checkpoint_tool(self):
        for path in ROOT.rglob("*.py"):
            name = path.relative_to(ROOT)
            if name.parts[0] not in CHECKPOINT_TOOL or name.name == "_tracker.py":
                self.assert_does_not_import(str(name), "._checkpoints", "._cli")

    def test_the_utilities_need_no_array_library(self):
        self.assert_does_not_import("_util/*.py", "jax", "numpy")

    @parameterized.parameters("stored", "formats", "rules", "runs", "outputs", "search")
    def test_snapshots_and_histories_are_unknown_to(self, folder):
        names = "_checkpoints.snapshots", "_checkpoints.history"
        self.assert_does_not_import(f"_checkpoints/{folder}/**/*.py", *names)

    def test_no_test_imports_another(self):
        for path in common.DATA.parent.rglob("*.py"):
            own = [x for x in imports(path) if x.startswith("tests.")]
            self.assertEmpty([x for x in own if "_test" in x], path)

    def test_no_module_imports_another_librarys_internals(self):
        for path in ROOT.rglob("*.py"):
            foreign = [x for x in imports(path) if not x.startswith("optax_ema_ext")]
            self.assertEmpty([x for x in foreign if "._" in x], path)

    def test_the_engine_and_the_formats_do_not_know_each_other(self):
        self.assert_does_not_import("_checkpoints/engine/*.py", ".formats")
        self.assert_does_not_import("_checkpoints/formats/**/*.py", ".engine")

    def test_the_history_does_not_know_the_search(self):
        self.assert_does_not_import("_checkpoints/history/*.py", ".search")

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
