"""Every example runs: those in docstrings, the README and docs/."""

import contextlib
import doctest
import importlib
import pathlib
import pkgutil
import re
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import absltest, parameterized
from flax import nnx

import optax_ema_ext as oe
from optax_ema_ext._cli import _flags
from tests import commands, common, stored

ROOT = pathlib.Path(__file__).parent.parent
PAGES = ["README.md", *sorted(f"docs/{x.name}" for x in ROOT.glob("docs/*.md"))]
MODULES = [x.name for x in pkgutil.walk_packages(oe.__path__, "optax_ema_ext.")]
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in (
        ("", oe),
        ("schedules.", oe.schedules),
        ("compat.", oe.compat),
        ("posthoc.", oe.posthoc),
    )
    for name in module.__all__
    if callable(getattr(module, name))
}


class DocsTest(common.TestCase):
    def run_doctest(self, test):
        report = []
        runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
        runner.run(test, out=report.append, clear_globs=False)
        self.assertFalse(runner.failures, "".join(report))

    @parameterized.parameters(MODULES)
    def test_docstrings(self, name):
        names = {"jax": jax, "jnp": jnp, "nnx": nnx, "oe": oe, "optax": optax}
        for test in doctest.DocTestFinder().find(
            importlib.import_module(name), globs=names
        ):
            with contextlib.chdir(folder := self.folder()):
                steps = {n: {"w": np.float32([n])} for n in (100, 200, 300, 400)}
                if any("ckpts" in x.source for x in test.examples):
                    stored.run(folder / "ckpts", "safetensors", steps)
                self.run_doctest(test)

    def test_every_public_name_has_an_example_and_a_reference_entry(self):
        reference = (ROOT / "docs/api.md").read_text()
        for name, value in PUBLIC.items():
            self.assertIn(">>>", value.__doc__, name)
            self.assertRegex(reference, rf"`{name}\b")

    def test_every_flag_is_in_the_commands_reference(self):
        reference = (ROOT / "docs/command.md").read_text()
        for name in _flags._FLAGS:
            self.assertRegex(reference, rf"--(no)?{name}\b")

    @parameterized.parameters(PAGES)
    def test_page(self, page):
        self.run_page(page)

    @parameterized.parameters("recipes", "field", "nnx", "saving", "labels")
    def test_page_in_tree_mode(self, name):
        with nnx.set_graph_mode(False):
            self.run_page(f"docs/{name}.md")

    def test_the_readme_is_short(self):
        text = (ROOT / "README.md").read_text()
        prose = re.sub(r"(?s)```.*?```|\n\|[^\n]*", "", text)
        self.assertLess(len(prose.split()), 600)

    def run_page(self, page):
        """A page's blocks run in order, in one namespace and an empty folder."""
        text, names = (ROOT / page).read_text(), {"__name__": __name__}
        self.enter_context(contextlib.chdir(folder := self.folder()))
        if page == "README.md":  # Its reader has a run and a script already.
            stored.manager(folder / "ckpts", {n: stored.level(n) for n in range(5)})
            (folder / "eval.py").write_text(
                "import random; print('loss', random.random())"
            )
        for block in re.finditer(r"(?ms)^```(\w*)\n(.*?)^```", text):
            (language, code), line = block.groups(), text.count("\n", 0, block.start(2))
            if language == "python":
                exec(compile("\n" * line + code, page, "exec"), names)
            elif language == "pycon":
                test = doctest.DocTestParser().get_doctest(
                    code, names, page, page, line
                )
                self.run_doctest(test)
                names = test.globs
            elif language not in (
                "text",
                "bash",
                "yaml",
            ):  # Other tests and .ci/run cover those.
                self.assertEqual(language, "sh")
                for arguments in re.findall("(?m)^optax-ema (.*)", code):
                    arguments = arguments.replace("--idle=3600", "--idle=0.1")
                    words = shlex.split(arguments, comments=True)
                    words = [
                        x.replace("=python ", f"={sys.executable} ") for x in words
                    ]
                    status, _, err = commands.command(*words)
                    self.assertEqual(status, 0, err)
                    self.assertNotIn("optax-ema:", err)


if __name__ == "__main__":
    absltest.main()
