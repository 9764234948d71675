"""`minnet plan` and `minnet train`."""

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

import minnet
from minnet.advice import for_the_shell
from minnet.cli.folder import RunFolder
from minnet.cli.job import JobFlags
from minnet.cli.outputs import Overwrite
from minnet.cli.reporting import ReportRows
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

Data = Annotated[
    str | None,
    typer.Argument(
        metavar="DATA",
        show_default=False,
        help="A table; a folder with a subfolder for each class; with --masks any folder of "
        "images; or with --net transformer a text.",
    ),
]


def plan(
    terminal: Terminal,
    flags: JobFlags,
    data: Data = None,
    explain: Annotated[
        str | None,
        typer.Option("--explain", metavar="BUFFER", help="Give one buffer's size as arithmetic."),
    ] = None,
) -> Result:
    """Show the memory that train would use, to the byte, without training."""
    planned = flags.job(data, terminal.quiet).plan()
    text = for_the_shell(str(planned)) if explain is None else str(planned.explain(explain))
    terminal.say(text)
    figures = planned.to_dict() if terminal.json else {}
    return figures if explain is None else figures | {"explanation": text}


def train(
    terminal: Terminal,
    flags: JobFlags,
    data: Data = None,
    out: Annotated[
        str | None,
        typer.Option(
            "--out",
            "-o",
            "--checkpoint",
            metavar="FOLDER",
            help="For the model, checkpoint, history and report. Default: a new folder in runs/.",
        ),
    ] = None,
    no_save: Annotated[bool, typer.Option("--no-save", help="Write no files.")] = False,
    report_rows: ReportRows = False,
    overwrite: Overwrite = False,
) -> Result:
    """Train a net within a memory budget. The same command with the same --out resumes."""
    from minnet.workers import job_to_join

    launch = job_to_join(flags.workers.workers)  # under mpiexec, every rank runs this command
    terminal.silent = bool(launch and launch.rank)
    if no_save and out is not None:
        raise UsageError("give --out or --no-save, not both")
    if launch and out is None and not no_save:
        raise UsageError("the ranks of a job must agree on a folder. Give --out, or --no-save")
    models = [path for path in (flags.net.start, flags.net.weights) if path]
    inputs = [data, flags.recipe.validation, flags.table.labels, *models]
    inputs += [os.path.join(path, MODEL_FILE) for path in models]
    folder = None if out is None else RunFolder.named(out, inputs, overwrite)
    try:
        job = flags.job(data, terminal.quiet, to_train=True, folder=out)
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
        job = flags.job(data, terminal.quiet, to_train=True)
        planned = job.plan()
        folder.forget_run()
    recipe = training_of(planned).recipe
    frozen = frozen_text(planned) if recipe.freeze else []  # not what the folds fix by themselves
    terminal.note("\n".join([*str(planned).splitlines()[:2], *frozen]))
    if folder is None and not no_save:
        folder = RunFolder.new(Path(data or "synthetic").resolve().name.partition(".")[0])
        terminal.note(f"There is no --out, so this run is kept in {folder.path}.")

    has_bar = job.options.get("progress", terminal.interactive)
    callbacks = [] if has_bar or recipe.folds else [EpochLog(terminal)]
    checkpoint = folder.path if folder else None
    try:
        run = minnet.train(
            job.subject, job.data, **job.options, checkpoint=checkpoint, callbacks=callbacks
        )
        diverged = run.stop_reason.startswith("diverged")
        run.command = job.command(data, run)
        if run.rank:
            return {}
        files = folder.save(run, report_rows) if folder and (run.epochs or not diverged) else {}
    except BaseException as error:
        if folder and folder.can_resume and (out is None or isinstance(error, KeyboardInterrupt)):
            again = "" if out else f" with --out {shlex.quote(str(folder.path))}"
            terminal.advice = f"To resume, run the same command{again}."
        raise
    # The plan's figures take a search for the largest batch, so they wait to be asked for.
    result = run_figures(run) | {"out": checkpoint, "files": files} if terminal.json else {}
    if diverged:
        terminal.salvage = result
        raise UsageError(_after_divergence(run, folder, bool(files)))
    terminal.say(describe(run))
    if folder:
        terminal.say(f"In {folder.path}: {', '.join(Path(f).name for f in files.values())}")
    return result


def _after_divergence(run: Run, folder: RunFolder | None, saved: bool) -> str:
    """A checkpoint belongs to its recipe, so a retry cannot share a folder with one."""
    which = "last finite" if run.best_epoch is None else "best epoch's"
    kept = f"{folder.path} has the {which} weights" if folder and saved else "No model was saved"
    elsewhere = ", and another --out" if folder and folder.can_resume else ""
    cure = cure_for_divergence(training_of(run.plan))
    return f"training {run.stop_reason}. {kept}. Try again with " + cure + elsewhere


@dataclass
class EpochLog:
    """A line for the first epoch, and then one every few seconds."""

    terminal: Terminal
    due: float = field(default_factory=monotonic)

    def __call__(self, epoch: Epoch) -> None:
        if monotonic() >= self.due:
            self.due = monotonic() + LOG_SECONDS
            self.terminal.note(f"Epoch {epoch.number}: {_scores_text(epoch.scores)}")


def describe(run: Run) -> str:
    length = counted(run.epochs, "epoch")
    lines = score_lines(run)
    lines.append(
        str(run.folds or f"{run.optimizer.name} stopped after {length}: {run.stop_reason}.")
    )
    if not run.folds and (scores := model_scores(run)):
        lines.append(
            f"The model is epoch {run.best_epoch or run.epochs}'s: {_scores_text(scores)}."
        )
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
