"""The folder that holds one run: its model, checkpoint, history and report."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from minnet.cli.outputs import check_outputs
from minnet.cli.spreadsheet import csv_line
from minnet.errors import UsageError
from minnet.model.files import as_path, replacing, sole_writer
from minnet.model.model_file import CHECKPOINT_FILE, FOLDS_FOLDER, MODEL_FILE
from minnet.training import Run

HISTORY_FILE, RECORD_FILE, REPORT_FILE = "history.csv", "run.json", "report.html"
RESULTS = (MODEL_FILE, HISTORY_FILE, RECORD_FILE, REPORT_FILE)
HEADS = {MODEL_FILE: b"", HISTORY_FILE: b"epoch,loss", RECORD_FILE: b'{"format":"minnet '}
RUNS = Path("runs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def named(cls, out: str, inputs: list[str | None], overwrite: bool) -> "RunFolder":
        """A checkpoint refuses another recipe itself. Results without one are anybody's."""
        folder = cls(as_path(out, "--out"))
        if os.path.exists(folder.path) and not os.path.isdir(folder.path):
            raise UsageError(f"--out takes a folder, and {out} is a file")
        if folder.path.suffix == ".safetensors" and not os.path.isdir(folder.path):
            raise UsageError(
                f"--out takes a folder, in which the model will be {MODEL_FILE}. "
                f"Give --out {folder.path.with_suffix('')}"
            )
        check_outputs([folder.path / name for name in RESULTS], inputs, overwrite, folder._is_own)
        return folder

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        """runs/NAME-1, or the next number that is free."""
        stem = re.sub(r"\W+", "-", name).strip("-")[:40] or "run"
        try:
            RUNS.mkdir(exist_ok=True)
            for number in count(1):
                with suppress(FileExistsError):
                    (path := RUNS / f"{stem}-{number}").mkdir()
                    break
        except OSError as error:
            raise UsageError(
                f"the run cannot be kept in {RUNS.absolute()}: {error.strerror}. "
                "Give --out a folder, or pass --no-save"
            ) from error
        return cls(path)

    @property
    def can_resume(self) -> bool:
        return os.path.isfile(self.path / CHECKPOINT_FILE)

    def _is_own(self, path: Path) -> bool:
        """Whether a file is one that this folder's run wrote."""
        from minnet.report import is_report

        if not (self.can_resume and path.is_file()):
            return False
        with path.open("rb") as file:
            head = file.read(64)
        return is_report(path) if path.name == REPORT_FILE else head.startswith(HEADS[path.name])

    def forget_run(self) -> None:
        """Make room for another run. The results stay until it replaces them."""
        with sole_writer(self.path):
            (self.path / CHECKPOINT_FILE).unlink()
            shutil.rmtree(self.path / FOLDS_FOLDER, ignore_errors=True)

    def save(self, run: Run, rows: bool) -> dict[str, str]:
        """Write the results, the most precious first. Returns their paths."""
        from minnet.report import report_from_record, save_record

        run.model.save(self.path / MODEL_FILE)
        with replacing(self.path / HISTORY_FILE) as file:
            file.write(csv_line(["epoch", *run.history]).encode())
            for epoch, scores in enumerate(zip(*run.history.values(), strict=True), start=1):
                file.write(csv_line([epoch, *scores]).encode())
        # A run that had finished already has no timings to give, so the first report stands.
        if run.usage or rows or not self._report_is_current():
            save_record(run, self.path / RECORD_FILE, rows=rows)
            report_from_record(self.path / RECORD_FILE, self.path / REPORT_FILE, rows=rows)
        names = {"model": MODEL_FILE, "checkpoint": CHECKPOINT_FILE, "history": HISTORY_FILE}
        return {
            key: str(self.path / name) for key, name in (names | {"report": REPORT_FILE}).items()
        }

    def _report_is_current(self) -> bool:
        try:
            times = [(self.path / name).stat().st_mtime_ns for name in (RECORD_FILE, REPORT_FILE)]
            return min(times) >= (self.path / CHECKPOINT_FILE).stat().st_mtime_ns
        except OSError:
            return False


def is_run_folder(path: str) -> bool:
    names = (MODEL_FILE, CHECKPOINT_FILE, RECORD_FILE)
    return any(os.path.isfile(Path(path, name).expanduser()) for name in names)
