"""The folder that holds one run: its model, checkpoint, history and report."""

import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from minnet.cli.outputs import check_outputs, csv_line
from minnet.errors import UsageError
from minnet.model.files import as_path, replacing, sole_writer
from minnet.model.model_file import CHECKPOINT_FILE, FOLDS_FOLDER, MODEL_FILE
from minnet.report import is_report, report_from_record, save_record
from minnet.training import Run

HISTORY_FILE, RECORD_FILE, REPORT_FILE = "history.csv", "run.json", "report.html"
RESULTS = (MODEL_FILE, HISTORY_FILE, RECORD_FILE, REPORT_FILE)
HEADS = {MODEL_FILE: b"", HISTORY_FILE: b"epoch,loss", RECORD_FILE: b'{"format":"minnet '}
RUNS = Path("runs")


def named_folder(out: str, inputs: list[str | None], overwrite: bool) -> Path:
    """A checkpoint refuses another recipe itself. Results without one are anybody's."""
    folder = as_path(out, "--out")
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"--out takes a folder, and {out} is a file")
    if folder.suffix == ".safetensors" and not os.path.isdir(folder):
        raise UsageError(
            f"--out takes a folder, in which the model will be {MODEL_FILE}. "
            f"Give --out {folder.with_suffix('')}"
        )
    check_outputs([folder / name for name in RESULTS], inputs, overwrite, _is_of_its_run)
    return folder


def new_folder(data: str | None) -> Path:
    """runs/NAME-1 for the data of that name, or the next number that is free."""
    name = Path(data or "synthetic").resolve().name.partition(".")[0]
    stem = re.sub(r"\W+", "-", name).strip("-")[:40] or "run"
    try:
        RUNS.mkdir(exist_ok=True)
        for number in count(1):
            with suppress(FileExistsError):
                (folder := RUNS / f"{stem}-{number}").mkdir()
                break
    except OSError as error:
        raise UsageError(
            f"the run cannot be kept in {RUNS.absolute()}: {error.strerror}. "
            "Give --out a folder, or pass --no-save"
        ) from error
    return folder


def can_resume(folder: Path | None) -> bool:
    return folder is not None and os.path.isfile(folder / CHECKPOINT_FILE)


def is_run_folder(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in (MODEL_FILE, CHECKPOINT_FILE, RECORD_FILE))


def _is_of_its_run(path: Path) -> bool:
    if not (can_resume(path.parent) and path.is_file()):
        return False
    if path.name == REPORT_FILE:
        return is_report(path)
    with path.open("rb") as file:
        return file.read(64).startswith(HEADS[path.name])


def forget_run(folder: Path) -> None:
    """Make room for another run. The results stay until it replaces them."""
    with sole_writer(folder):
        (folder / CHECKPOINT_FILE).unlink()
        shutil.rmtree(folder / FOLDS_FOLDER, ignore_errors=True)


def save_results(run: Run, folder: Path, rows: bool) -> dict[str, Path]:
    """Write them, the most precious first. Returns the paths of the run's files."""
    checkpoint, model, history, record, page = (folder / n for n in (CHECKPOINT_FILE, *RESULTS))
    run.model.save(model)
    with replacing(history) as file:
        epochs = zip(count(1), *run.history.values())
        file.writelines(csv_line(row).encode() for row in (["epoch", *run.history], *epochs))
    # A run that had finished already has no timings to give, so the first report stands.
    if run.usage or rows or min(_written(record), _written(page)) < _written(checkpoint):
        save_record(run, record, rows=rows)
        report_from_record(record, page, rows=rows)
    return {"model": model, "checkpoint": checkpoint, "history": history, "report": page}


def _written(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else -1
