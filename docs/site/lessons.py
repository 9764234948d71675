"""Runs a lesson a cell at a time, and makes a page of its text, code, output and pictures."""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jupytext

SAVED = re.compile(r"^Saved (.+\.png)\n", re.MULTILINE)  # what `course.show` prints


def render(lesson: Path) -> tuple[str, dict[str, bytes]]:
    """The page as Markdown, and the pictures that it shows, by file name."""
    parts, pictures, namespace = [], {}, {"__name__": "__main__", "__file__": str(lesson)}
    cells = jupytext.read(lesson).cells
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        mock.patch.object(sys, "path", [str(lesson.parent), *sys.path]),
    ):
        for number, cell in enumerate(cells):
            if cell.cell_type == "markdown":
                parts.append(cell.source)
                continue
            script = Path(folder, f"{lesson.stem}_cell_{number}.py")  # for tracebacks to quote
            script.write_text(cell.source, encoding="utf-8")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile(cell.source, script, "exec"), namespace)
            parts.append(f"```python\n{cell.source}\n```")
            if output := SAVED.sub("", printed.getvalue()).rstrip():
                parts.append(f'```text title="Output"\n{output}\n```')
            for path in map(Path, SAVED.findall(printed.getvalue())):
                pictures[path.name] = path.read_bytes()
                parts.append(f"![The figure that this cell draws]({path.name})")
    parts.append(f"Run this lesson yourself: [{lesson.name}]({lesson.name}).")
    return "\n\n".join(parts), pictures
