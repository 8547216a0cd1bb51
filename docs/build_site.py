"""MkDocs hooks. They add the README, the notebooks and the docstrings to the site."""

import pathlib
import re

import nbconvert
from mkdocs.structure.files import File, InclusionLevel

ROOT = pathlib.Path(__file__).parent.parent


def on_files(files, config):
    pages = {"index.md": (ROOT / "README.md").read_text()}
    pages["CHANGELOG.md"] = (ROOT / "CHANGELOG.md").read_text()
    pages = {name: text.replace("](docs/", "](") for name, text in pages.items()}
    for path in sorted(ROOT.glob("colabs/*.ipynb")):
        text, found = nbconvert.MarkdownExporter().from_filename(
            path, {"unique_key": path.stem}
        )
        pages[f"colabs/{path.stem}.md"] = f"{text}\n\n[Download]({path.name})\n"
        extras = found["outputs"] | {path.name: path.read_bytes()}
        pages |= {f"colabs/{name}": data for name, data in extras.items()}
    pages |= {f"examples/{x.name}": x.read_text() for x in ROOT.glob("examples/*.py")}
    for name, content in pages.items():
        included = InclusionLevel.INCLUDED
        files.append(File.generated(config, name, content=content, inclusion=included))
    return files


def _with_docstrings(table):
    """A table of names, and then the reference entry of each."""
    names = re.findall(r"(?m)^\| `([\w.]+)`", table[0])
    linked = re.sub(r"(?m)^\| `([\w.]+)`", r"| [`\1`][optax_ema_ext.\1]", table[0])
    return linked + "".join(f"\n::: optax_ema_ext.{name}\n" for name in names)


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        markdown = re.sub(r"(?m)(^\|.*\n)+", _with_docstrings, markdown)
    markdown = markdown.replace("](../examples/", "](examples/")
    if not page.file.src_uri.startswith("colabs/"):
        markdown = re.sub(r"\]\((?:\.\./)?(colabs/\w+)\.ipynb", r"](\1.md", markdown)
    return markdown
