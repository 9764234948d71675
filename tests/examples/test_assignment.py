"""The grader passes the solution, and fails the starter and likely mistakes with a useful hint."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "examples" / "assignment"
GRADER = "examples/assignment/grade.py"


def run_pytest(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *arguments]
    quick = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return subprocess.run(command, cwd=ROOT, env=quick, capture_output=True, text=True, timeout=120)


def test_the_solution_gets_full_marks():
    result = run_pytest(GRADER, "--answers=examples/assignment/solution.py")
    assert "Score: 6 of 6" in result.stdout
    assert result.returncode == pytest.ExitCode.OK


def test_the_starter_gets_none():
    result = run_pytest(GRADER)
    assert "Score: 0 of 6" in result.stdout
    assert result.stdout.splitlines().count("Not answered yet.") == 6
    assert result.returncode == pytest.ExitCode.TESTS_FAILED


def test_pytest_does_not_find_the_grader_unasked():
    assert run_pytest("examples").returncode == pytest.ExitCode.NO_TESTS_COLLECTED


VARIANCE = "    count, mean, squares ="
SUM_OF_SQUARES = """\
    n, total, squares = sum(np.array([len(c), c.sum(), (c * c).sum()]) for c in chunks)
    return squares / n - (total / n) ** 2
"""


def mistake(task, right, wrong, hint):
    """The solution, with `wrong` in place of `right`."""
    return pytest.param(task, right, wrong, hint, id=f"{task}-{hint}")


@pytest.mark.parametrize(
    ("task", "right", "wrong", "hint"),
    [
        mistake(1, "(inputs + 1)", "inputs", "biases"),
        mistake(1, "(2 + STATE", "(1 + STATE", "gradients"),
        mistake(1, '"adam": 2', '"adam": 1', "Adam keep"),
        mistake(1, "math.ceil(count * 4 / 64) * 64", "count * 4", "Round each vector"),
        mistake(1, "return (2 +", "(2 +", "not None"),
        mistake(2, "step < end", "step <= end", "no longer alive"),
        mistake(2, "sum(size for", "sum(1 for", "Count bytes"),
        mistake(2, "max(sorted(", "max(list(", "earliest"),
        mistake(3, " + shift**2 * count * share", "", "means differ"),
        mistake(3, "squares / count", "squares / (count - 1)", "Divide by n"),
        mistake(3, "mean += shift * share", "mean = chunk.mean()", "longer chunk"),
        mistake(3, VARIANCE, SUM_OF_SQUARES + VARIANCE, "loses its digits"),
        mistake(3, "in chunks:", "in list(chunks):", "worth of memory"),
        mistake(4, "min(way.peak", "max(way.peak", "less would do"),
        mistake(4, "min(way.peak", "min(way.minimum", "that budget costs"),
        mistake(4, "min(way.peak", "min(way.peak / 2**20", "nothing fits"),
        mistake(5, "xp.absolute(x, out=y)", "xp.copyto(y, x)", "negative x"),
        mistake(5, "        dx *= dy\n", "", "Softsign"),
        mistake(5, "xp.divide(x, y, out=y)", "xp.copyto(y, x / y)", "allocat"),
        mistake(5, "xp, y, dy, dx", "xp, x, y, dy, dx", "asks for x"),
        mistake(6, "mixed / total", "mixed", "add up to 1"),
        mistake(6, "mixed * shrink", "mixed", "shrink both"),
        mistake(6, "max(top, scores.max())", "0", "overflows"),
        mistake(6, "max(top, scores.max())", "scores.max()", "tile's own"),
        mistake(6, "in tiles:", "in list(tiles):", "memory grows"),
    ],
)
def test_a_likely_mistake_fails_with_its_hint(task, right, wrong, hint, tmp_path):
    solution = (FOLDER / "solution.py").read_text(encoding="utf-8")
    assert solution.count(right) == 1
    path = tmp_path / "answers.py"
    path.write_text(solution.replace(right, wrong), encoding="utf-8")

    grader = runpy.run_path(str(ROOT / GRADER))
    [grade] = [test for name, test in grader.items() if name.startswith(f"test_{task}_")]
    with pytest.raises(pytest.fail.Exception, match=hint):
        grade(SimpleNamespace(**runpy.run_path(str(path))))
