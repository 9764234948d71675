"""The lessons assert their own claims. These tests run them, and check their form."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import extra

import minnet
from minnet.backend import using

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LESSONS = sorted(EXAMPLES.glob("[01]*.py"))
each_lesson = pytest.mark.parametrize("lesson", LESSONS, ids=lambda path: path.stem)


@pytest.fixture
def course(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / "course.py")))


def test_the_index_links_to_every_lesson():
    index = (EXAMPLES / "README.md").read_text(encoding="utf-8")
    assert len(LESSONS) == 15
    assert [lesson.name for lesson in LESSONS if f"({lesson.name})" not in index] == []


@each_lesson
@pytest.mark.filterwarnings("ignore:.*tmpfs:minnet.MinnetWarning", "error::UserWarning")
def test_a_lesson_runs_draws_and_checks_a_prediction(lesson, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    with using("numpy"):
        runpy.run_path(str(lesson), run_name="__main__")
    assert "No prediction made. The answer is" in capsys.readouterr().out
    pictures = list(tmp_path.glob("runs/lessons/*.png"))
    assert len(pictures) == lesson.read_text(encoding="utf-8").count("\nshow(") > 0
    for path in pictures:
        with Image.open(path) as picture:
            assert np.asarray(picture.convert("L")).std() > 10


def test_plain_python_runs_a_lesson_from_any_folder(tmp_path):
    subprocess.run([sys.executable, LESSONS[2]], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "runs/lessons/3-chunks.png").exists()


@each_lesson
def test_a_lesson_becomes_a_notebook_with_the_same_code(lesson, tmp_path):
    jupytext, nbformat = extra("jupytext"), extra("nbformat")
    jupytext.write(jupytext.read(lesson), tmp_path / "lesson.ipynb")
    notebook = nbformat.read(tmp_path / "lesson.ipynb", as_version=4)
    nbformat.validate(notebook)

    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    statements = [ast.dump(one) for cell in code for one in ast.parse(cell).body]
    script = ast.parse(lesson.read_text(encoding="utf-8"))
    assert statements == [ast.dump(one) for one in script.body]

    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert prose.startswith(f"# {int(lesson.name[:2])}. ")
    assert prose.index("## Predict") < prose.index("## Solution")


def test_in_a_notebook_a_picture_is_shown_and_not_saved(course, tmp_path, monkeypatch):
    shown = []
    display = SimpleNamespace(Image=bytes, display=shown.append)
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    course.show(SimpleNamespace(savefig=lambda file, format: file.write(format.encode())), "name")
    assert shown == [b"png"]
    assert not list(tmp_path.iterdir())


def test_check_tells_right_from_wrong(course, capsys):
    course.check(1024, 1024)
    course.check(0, 1024)
    said = capsys.readouterr().out.splitlines()
    assert said == ["Right: 1,024.", "You predicted 0, and the answer is 1,024."]


def test_same_bits_tells_models_apart(course):
    net, data = minnet.feedforward(2), minnet.synthetic(4, (2, 2, 1), 2)
    one, twin, other = (minnet.build(net, data, seed=seed) for seed in (0, 0, 1))
    assert course.same_bits(one, twin)
    assert not course.same_bits(one, other)
