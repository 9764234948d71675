"""`minnet report`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from minnet.cli.flags import JOB, Flags, Overwrite, ReportRows, argument, option
from minnet.cli.folder import RECORD_FILE, REPORT_FILE, is_run_folder
from minnet.cli.job import Job
from minnet.cli.outputs import check_outputs, out_file
from minnet.cli.terminal import Result, Terminal
from minnet.errors import UsageError
from minnet.model.files import as_path
from minnet.model.model_file import CHECKPOINT_FILE, MODEL_FILE
from minnet.report import compare_runs, is_report, report_from_record

SOURCES = "A finished run's folder; several, to set side by side; or data to plan, as for plan."
OUT = "An .html file, or a folder. Default: RUN/report.html, comparison.html or plan.html."


def report(
    terminal: Terminal,
    flags: Annotated[Flags, JOB],
    sources: Annotated[list[str] | None, argument("RUN...|DATA", SOURCES)] = None,
    out: Annotated[str | None, option("--out -o", "FILE", OUT)] = None,
    report_rows: ReportRows = False,
    overwrite: Overwrite = False,
) -> Result:
    """Write a run, several runs side by side, or a plan as one HTML page that works offline."""
    sources = sources or []
    records = {source: record for source in sources if (record := _record_of(source))}
    if records:
        flags.refuse(
            JOB, f"{min(records)} is a run, and its settings stand. To plan, give its data"
        )
    if len(sources) > 1:
        if others := [source for source in sources if source not in records]:
            raise UsageError(f"only runs can be set side by side, and {others[0]} is not one")
        page = report_path(out, "comparison.html", overwrite)
        compare_runs(records, page)
    elif records:
        (record,) = records.values()
        page = report_path(out or str(record.parent), REPORT_FILE, overwrite)
        report_from_record(record, page, rows=report_rows)
    else:
        page = report_path(out, "plan.html", overwrite, sources)
        Job(flags, next(iter(sources), None)).plan().report(page)
    terminal.say(f"Wrote {page}")
    return {"report": page}


def report_path(out: str | None, usual: str, overwrite: bool, inputs: Sequence[str] = ()) -> Path:
    """An earlier report is drawn anew; any other file is replaced only with --overwrite."""
    path = out_file(out, usual)
    check_outputs([path], inputs, overwrite, renewable=is_report)
    return path


def _record_of(source: str) -> Path | None:
    """The record of the run that a folder, or one of its files, stands for. None for data."""
    path = as_path(source, "the run")
    of_a_run = path.is_file() and path.name in (MODEL_FILE, CHECKPOINT_FILE, RECORD_FILE)
    if (record := (path.parent if of_a_run else path) / RECORD_FILE).is_file():
        return record
    if is_run_folder(path):
        raise UsageError(
            f"{source} has no {RECORD_FILE}, which minnet train writes when it finishes. "
            "If it was interrupted, run the same command again"
        )
    if path.is_file() and path.suffix.lower() == ".safetensors":
        model = shlex.quote(source)
        raise UsageError(
            f"{source} is a model, and no record of its run is beside it. Give the folder that "
            f"minnet train wrote; or draw its scores with: minnet evaluate {model} DATA --plot "
            f"scores.png; or its memory with: minnet report DATA --start {model}"
        )
    return None
