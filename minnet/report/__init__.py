"""Plans, runs and arenas made visible: explanations, figures, notebook views and the HTML report.

plan or run -> record (plain, checked data) -> page (one file). Matplotlib is slow to load, so it
is imported only by what needs it.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from minnet.errors import UsageError
from minnet.model.files import as_path, replacing
from minnet.planning import Plan
from minnet.report.collect import record_of
from minnet.report.explanation import explain
from minnet.report.page import arena_html, comparison_page, plan_html, report_page, run_html
from minnet.report.record import load_record, to_json
from minnet.training.run import Run

if TYPE_CHECKING:
    from minnet.report.figures import plot_arena, plot_plan
    from minnet.report.score_figures import plot_run, plot_scores

__all__ = [
    "arena_html",
    "compare_runs",
    "explain",
    "plan_html",
    "plot_arena",
    "plot_plan",
    "plot_run",
    "plot_scores",
    "report_from_record",
    "run_html",
    "save_record",
    "write_report",
]

PathLike = str | os.PathLike[str]
MOST_RUNS = 8  # side by side: as many as the curves have colours


def write_report(subject: Plan | Run, path: PathLike, *, rows: bool = False) -> Path:
    """Write one HTML file that works offline. It holds rows of a table only with `rows`."""
    return _write(_page_path(path), report_page(record_of(subject, rows), rows))


def save_record(subject: Plan | Run, path: PathLike, *, rows: bool = False) -> Path:
    """Write all that a report shows as JSON, so that it can be drawn without the data or model."""
    return _write(as_path(path, "the record's file"), to_json(record_of(subject, rows)))


def report_from_record(record_path: PathLike, html_path: PathLike, *, rows: bool = False) -> Path:
    """Draw the report of a file that `save_record` wrote. A damaged one raises `DataError`."""
    return _write(_page_path(html_path), report_page(load_record(record_path), rows))


def compare_runs(runs: Mapping[str, Run | PathLike], path: PathLike) -> Path:
    """Write a page that sets 2 to 8 runs side by side. Give each by name: a `Run` or its record."""
    if not isinstance(runs, Mapping):
        raise UsageError('give the runs by name, as in {"slow": one_run, "fast": another}')
    if not 2 <= len(runs) <= MOST_RUNS:
        raise UsageError(f"a page sets 2 to {MOST_RUNS} runs side by side, not {len(runs)}")
    target = _page_path(path)
    records = {
        str(name): record_of(run) if isinstance(run, Run | Plan) else load_record(run)
        for name, run in runs.items()
    }
    return _write(target, comparison_page(records))


def is_report(path: Path) -> bool:
    """Whether a file is a page that minnet wrote, in this release or an earlier one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(1024)
    return b"script-src 'sha256-" in head and b"<title>minnet: " in head


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'minnet.report' has no attribute {name!r}")
    from minnet.report import figures, score_figures

    return getattr(figures, name, None) or getattr(score_figures, name)


def _page_path(path: PathLike) -> Path:
    """Insisting on the ending also keeps a slip from overwriting a model or a table."""
    target = as_path(path, "the report's file")
    if target.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"a report is a web page, so its name must end in .html: {path}")
    return target


def _write(target: Path, text: str) -> Path:
    with replacing(target) as file:
        file.write(text.encode(errors="replace"))  # a file's name need not be valid Unicode
    return target
