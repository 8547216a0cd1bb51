"""Imports point one way."""

import ast
import pathlib

from absl.testing import absltest

import optax_ema_ext as oe
from tests import common

ROOT = pathlib.Path(oe.__file__).parent
LAYERS = [
    "_state", "_tree", "_averaging", "schedules", "_transforms", "compat", "_access",
    "_nnx", "_io", "posthoc", "_loading", "__init__", "_cli", "__main__",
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


def reached(path, trail=()):
    """Everything that a file imports, through the package's other files too."""
    assert path not in trail, f"An import cycle: {[x.name for x in trail]}"
    inner = (reached(x, (*trail, path)) for x in set(own_imports(path)))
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

    def test_the_command_does_not_go_around_run(self):
        for path in ROOT.glob("_cli/*.py"):
            self.assertEmpty([x for x in imports(path) if "._io" in x], path)

    def test_the_kernel_does_not_import_flax(self):
        for path in ROOT.glob("_averaging/*.py"):
            self.assertEmpty([x for x in imports(path) if x.startswith("flax")], path)

    def test_the_solver_does_not_reach_orbax(self):
        found = reached(ROOT / "posthoc/_solver.py")
        self.assertIn("numpy", found)
        self.assertEmpty([x for x in found if x.startswith(("orbax", "tensorstore"))])


if __name__ == "__main__":
    absltest.main()
