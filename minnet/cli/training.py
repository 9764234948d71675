"""`minnet plan` and `minnet train`."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Annotated

import minnet
from minnet.advice import for_the_shell
from minnet.cli.flags import JOB, Flags, Overwrite, ReportRows, argument, option
from minnet.cli.folder import can_resume, forget_run, named_folder, new_folder, save_results
from minnet.cli.job import Job
from minnet.cli.terminal import Result, Terminal
from minnet.errors import DataError, StorageError, UsageError
from minnet.memory import format_size
from minnet.model.model_file import MODEL_FILE
from minnet.notices import counted
from minnet.planning.summary import frozen_text
from minnet.training import Epoch, Run
from minnet.training.checkpoint import stored_run
from minnet.training.hints import cure_for_divergence
from minnet.training.identity import DifferentRunError
from minnet.training.request import training_of
from minnet.training.run import score_lines

LOG_SECONDS = 5.0  # between the lines that a log gets instead of a progress bar
DATA = (
    "A table; a folder with a subfolder for each class; with --masks any folder of images; or with "
    "--net transformer a text."
)
OUT = "For the model, checkpoint, history and report. Default: a new folder in runs/."


def plan(
    terminal: Terminal,
    flags: Annotated[Flags, JOB],
    data: Annotated[str | None, argument("DATA", DATA)] = None,
    explain: Annotated[str | None, option("--explain", "BUFFER", "Its size as arithmetic.")] = None,
) -> Result:
    """Show the memory that train would use, to the byte, without training."""
    planned = Job(flags, data).plan()
    text = for_the_shell(str(planned)) if explain is None else str(planned.explain(explain))
    terminal.say(text)
    figures = planned.to_dict() if terminal.json else {}
    return figures if explain is None else figures | {"explanation": text}


def train(
    terminal: Terminal,
    flags: Annotated[Flags, JOB],
    data: Annotated[str | None, argument("DATA", DATA)] = None,
    out: Annotated[str | None, option("--out -o --checkpoint", "FOLDER", OUT)] = None,
    no_save: Annotated[bool, option("--no-save", None, "Write no files.")] = False,
    report_rows: ReportRows = False,
    overwrite: Overwrite = False,
) -> Result:
    """Train a net within a memory budget. The same command with the same --out resumes."""
    from minnet.workers import job_to_join

    launch = job_to_join(flags.get("workers"))  # under mpiexec, every rank runs this command
    terminal.silent = bool(launch and launch.rank)
    if no_save and out is not None:
        raise UsageError("give --out or --no-save, not both")
    if launch and out is None and not no_save:
        raise UsageError("the ranks of a job must agree on a folder. Give --out, or --no-save")
    models = flags.within(("start", "weights")).values()
    inputs = [data, *flags.within(("validation", "validation_masks", "labels")).values(), *models]
    inputs += [os.path.join(path, MODEL_FILE) for path in models]
    folder = None if out is None else named_folder(out, inputs, overwrite)
    try:
        job = Job(flags, data, to_train=True, folder=out)
        planned = job.plan(out)
    except (UsageError, DataError) as error:
        # A stored run lends its net and recipe, which may fail on other data before any comparison.
        is_another = isinstance(error, DifferentRunError)
        if isinstance(error, StorageError) or not (folder and (is_another or stored_run(out))):
            raise
        if not overwrite or launch:  # the ranks of a job would race for the folder
            if not is_another:
                terminal.advice = (
                    f"This would resume the run in {out}, with its net and recipe. "
                    "For a new run, use another folder or --overwrite."
                )
            raise
        job = Job(flags, data, to_train=True)
        planned = job.plan()
        forget_run(folder)
    recipe = training_of(planned).recipe
    frozen = frozen_text(planned) if recipe.freeze else []  # not what the folds fix by themselves
    terminal.note("\n".join([*str(planned).splitlines()[:2], *frozen]))
    if folder is None and not no_save:
        folder = new_folder(data)
        terminal.note(f"There is no --out, so this run is kept in {folder}.")

    options = {"progress": terminal.has_bar, "checkpoint": folder} | job.options
    callbacks = [] if options["progress"] or recipe.folds else [EpochLog(terminal)]
    try:
        run = minnet.train(job.subject, job.data, **options, callbacks=callbacks)
        if run.rank:
            return {}
        run.command, diverged = job.command(run), run.stop_reason.startswith("diverged")
        is_worth_saving = run.epochs or not diverged
        files = save_results(run, folder, report_rows) if folder and is_worth_saving else {}
    except BaseException as error:
        if can_resume(folder) and (out is None or isinstance(error, KeyboardInterrupt)):
            again = "" if out else f" with --out {shlex.quote(str(folder))}"
            terminal.advice = f"To resume, run the same command{again}."
        raise
    # The plan's figures take a search for the largest batch, so they wait to be asked for.
    result = run_figures(run) | {"out": folder, "files": files} if terminal.json else {}
    if diverged:
        terminal.salvage = result
        raise UsageError(_after_divergence(run, folder, bool(files)))
    terminal.say(_summary(run))
    if folder:
        terminal.say(f"In {folder}: {', '.join(path.name for path in files.values())}")
    return result


def _after_divergence(run: Run, folder: Path | None, saved: bool) -> str:
    """A checkpoint belongs to its recipe, so a retry cannot share a folder with one."""
    which = "last finite" if run.best_epoch is None else "best epoch's"
    kept = f"{folder} has the {which} weights" if saved else "No model was saved"
    cure = cure_for_divergence(training_of(run.plan)) + ", and another --out" * can_resume(folder)
    return f"training {run.stop_reason}. {kept}. Try again with " + cure


@dataclass
class EpochLog:
    """A line for the first epoch, and then one every few seconds."""

    terminal: Terminal
    due: float = field(default_factory=monotonic)

    def __call__(self, epoch: Epoch) -> None:
        if monotonic() >= self.due:
            self.due = monotonic() + LOG_SECONDS
            self.terminal.note(f"Epoch {epoch.number}: {_scores_text(epoch.scores)}")


def _summary(run: Run) -> str:
    stopped = f"{run.optimizer.name} stopped after {counted(run.epochs, 'epoch')}"
    lines = [*score_lines(run), str(run.folds or f"{stopped}: {run.stop_reason}.")]
    if not run.folds and (scores := _scores_text(model_scores(run))):
        lines.append(f"The model is epoch {run.best_epoch or run.epochs}'s: {scores}.")
    lines.append(
        f"Peak memory: {run.plan.peak:,} bytes planned, {run.memory.peak:,} recorded "
        f"({format_size(run.memory.peak)} of {format_size(run.plan.budget)})."
    )
    return "\n".join([*lines, *map(for_the_shell, run.hints)])


def model_scores(run: Run) -> dict[str, float]:
    """Of the epoch whose weights the model has."""
    epoch = run.best_epoch or run.epochs
    return {name: values[epoch - 1] for name, values in run.history.items() if values}


def run_figures(run: Run) -> Result:
    figures = run.plan.to_dict()
    return {
        "optimizer": run.optimizer.name,
        "epochs": run.epochs,
        "epochs_run": run.folds.epochs_run if run.folds else len(run.usage),
        "best_epoch": run.best_epoch,
        "stop_reason": run.stop_reason,
        "scores": model_scores(run),
        **run.scores,
        "baselines": run.baselines,
        "hints": [for_the_shell(hint) for hint in run.hints],
        "history": run.history,
        "seconds": run.folds.seconds if run.folds else sum(epoch.seconds for epoch in run.usage),
        "classes": run.model.classes,
        "memory": {"peak": run.memory.peak},
        "plan": {name: figures[name] for name in figures if name not in ("buffers", "steps")},
    }


def _scores_text(scores: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in scores.items())
