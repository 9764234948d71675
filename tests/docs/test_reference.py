"""The generated pages are current, and the tools that make the site work."""

import importlib
import inspect
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import extra

import minnet
from minnet.cli.app import make_command
from minnet.options import RECIPE, RESOURCES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(DOCS / "site")
    return importlib.import_module


@pytest.mark.parametrize("name", ["api.md", "flags.md"])
def test_a_generated_page_is_current(tool, name):
    extra("sklearn")
    written = (DOCS / name).read_text(encoding="utf-8")
    assert written == tool("reference").page(name), "run: python docs/site/reference.py"


def test_the_reference_has_every_name_and_flag(tool):
    extra("sklearn")
    api, flags = (tool("reference").page(name, whole=True) for name in ("api.md", "flags.md"))
    names = [name for name in minnet.__all__ if not inspect.ismodule(getattr(minnet, name))]
    assert [name for name in [*names, "Plan.peak", "Run.history"] if f"# `{name}`" not in api] == []
    assert "\n- `target`: " in api
    options = [one for command in make_command().commands.values() for one in command.params]
    wanted = {flag for one in options if not one.hidden for flag in one.opts if flag[:2] == "--"}
    assert wanted - set(re.findall(r"--[\w-]+", flags)) == set()


def test_a_field_is_described_by_its_comment_or_its_string(tool):
    @dataclass
    class Fields:
        bare: int
        beside: int  # one
        # two
        above: int
        below: int
        """three"""

    described = tool("reference").assignments(Fields)
    assert described == {"bare": "", "beside": "one", "above": "two", "below": "three"}


def test_a_lesson_is_shown_with_its_output_and_pictures(tool, tmp_path):
    extra("jupytext")
    lesson = tmp_path / "01_sums.py"
    lesson.write_text(
        "# %% [markdown]\n# # Sums\n\n# %%\nx = 6\n\n# %%\nfrom pathlib import Path\n"
        "print(x * 7)\nPath('a.png').write_bytes(b'dots')\nprint('Saved', 'a.png')\n"
    )
    page, pictures = tool("lessons").render(lesson)
    assert page.startswith("# Sums\n\n```python\nx = 6\n```\n\n```python")
    assert '"Output"\n42\n```\n\n![' in page and pictures == {"a.png": b"dots"}


def test_the_training_page_has_every_option():
    text = (DOCS / "training.md").read_text(encoding="utf-8")
    for heading, options in {"The recipe": RECIPE, "Resources": RESOURCES}.items():
        section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
        cells = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
        assert set(re.findall(r"\w+", " ".join(cells))) == set(options)
