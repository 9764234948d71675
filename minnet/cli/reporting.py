"""`minnet report`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from minnet.cli.folder import RECORD_FILE, REPORT_FILE, is_run_folder
from minnet.cli.job import JobFlags
from minnet.cli.outputs import Overwrite, check_outputs
from minnet.cli.terminal import Result, Terminal
from minnet.errors import UsageError
from minnet.model.files import as_path
from minnet.model.model_file import CHECKPOINT_FILE, MODEL_FILE

PLAN_FILE, COMPARISON_FILE = "plan.html", "comparison.html"

ReportRows = Annotated[
    bool, typer.Option("--report-rows", help="Show 8 rows of a table's data in the report.")
]


def report(
    terminal: Terminal,
    flags: JobFlags,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="RUN...|DATA",
            show_default=False,
            help="The --out folder of a finished run; several, to set them side by side; or data "
            "to plan with the flags of plan.",
        ),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            metavar="FILE",
            help=f"An .html file, or a folder. Default: RUN/{REPORT_FILE}, {COMPARISON_FILE} or "
            f"{PLAN_FILE}.",
        ),
    ] = None,
    report_rows: ReportRows = False,
    overwrite: Overwrite = False,
) -> Result:
    """Write a run, several runs side by side, or a plan as one HTML page that works offline."""
    from minnet.report import compare_runs, report_from_record

    sources = sources or []
    records = {source: record for source in sources if (record := _record_of(source))}
    if records:
        flags.refuse(f"{min(records)} is a run, and its settings stand. To plan, give its data")
    if len(sources) > 1:
        if others := [source for source in sources if source not in records]:
            raise UsageError(f"only runs can be set side by side, and {others[0]} is not one")
        page = report_path(out or COMPARISON_FILE, COMPARISON_FILE, overwrite)
        compare_runs(records, page)
    elif records:
        (record,) = records.values()
        page = report_path(out or str(record.parent / REPORT_FILE), REPORT_FILE, overwrite)
        report_from_record(record, page, rows=report_rows)
    else:
        page = report_path(out or PLAN_FILE, PLAN_FILE, overwrite, sources)
        flags.job(next(iter(sources), None), terminal.quiet).plan().report(page)
    terminal.say(f"Wrote {page}")
    return {"report": page}


def report_path(out: str, usual_name: str, overwrite: bool, inputs: Sequence[str] = ()) -> Path:
    """An earlier report is drawn anew; any other file is replaced only with --overwrite."""
    from minnet.report import is_report

    path = as_path(out, "--out")
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= usual_name
    elif path.suffix.lower() not in (".html", ".htm"):  # so that it replaces no data and no model
        raise UsageError(f"a report's name ends in .html, and --out is {out}")
    check_outputs([path], inputs, overwrite, renewable=is_report)
    return path


def _record_of(source: str) -> Path | None:
    """The record of the run that a folder, or one of its files, stands for. None for data."""
    path = as_path(source, "the run")
    record = (path if is_run_folder(source) else path.parent) / RECORD_FILE
    if is_run_folder(source) and not record.is_file():
        raise UsageError(
            f"{source} has no {RECORD_FILE}, which minnet train writes when it finishes. "
            "If it was interrupted, run the same command again"
        )
    of_a_run = path.is_file() and path.name in (MODEL_FILE, CHECKPOINT_FILE, RECORD_FILE)
    if is_run_folder(source) or (of_a_run and record.is_file()):
        return record
    if path.is_file() and path.suffix.lower() == ".safetensors":
        model = shlex.quote(source)
        raise UsageError(
            f"{source} is a model, and no record of its run is beside it. Give the folder that "
            f"minnet train wrote; or draw its scores with: minnet evaluate {model} DATA --plot "
            f"scores.png; or its memory with: minnet report DATA --start {model}"
        )
    return None
