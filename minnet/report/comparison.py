"""Several runs on one page: what differs in their recipes, and what came of it."""

from minnet.errors import UsageError
from minnet.memory import format_size
from minnet.notices import counted
from minnet.report.page import whole_page
from minnet.report.record import Record, RunRecord
from minnet.training.run import format_seconds

MOST_RUNS = 8  # as many as the curves have colours


def comparison_page(records: dict[str, Record]) -> str:
    """`records` are by the names that the page calls them."""
    runs = {name: record.run for name, record in records.items() if record.run}
    if plans := records.keys() - runs.keys():
        raise UsageError(f"only runs can be set side by side, and {min(plans)} is a plan")
    # Records of early releases have only a few facts in place of a recipe.
    settings = _rows([(one.recipe or one.facts) | one.versions for one in records.values()])
    return whole_page(
        "comparison.html",
        ("comparison",),
        [{"name": name, "history": run.history} for name, run in runs.items()],
        runs=runs,
        recorded={key for run in runs.values() for key, values in run.history.items() if values},
        results=_rows([*map(_scores, runs.values())]) | _rows([*map(_costs, runs.values())]),
        different={name: row for name, row in settings.items() if len(set(row)) > 1},
        shared={name: row[0] for name, row in settings.items() if len(set(row)) == 1},
        same_samples=len({run.quality and run.quality.fingerprint for run in runs.values()}) == 1,
    )


def _scores(run: RunRecord) -> dict[str, str]:
    if run.quality and run.quality.figures:
        return run.quality.figures | {"Scored on": run.quality.headline.rpartition(" on ")[2]}
    at = (run.best_epoch or run.epochs) - 1
    found = {name: values[at] for name, values in run.history.items() if values}
    return {name: f"{value:.4g}" for name, value in found.items() if value is not None}


def _costs(run: RunRecord) -> dict[str, str]:
    time = format_seconds(sum(run.seconds.values())) if run.timed_epochs else "not recorded"
    if 0 < run.timed_epochs < run.epochs:
        time += f" in the last {counted(run.timed_epochs, 'epoch')}"
    if run.search_seconds:
        time = f"{format_seconds(run.search_seconds)} for all the trials"
    best = f" (best: {run.best_epoch:,})" if run.best_epoch else ""
    return {"Epochs": f"{run.epochs:,}{best}", "Peak": format_size(run.measured_peak), "Time": time}


def _rows(columns: list[dict[str, str]]) -> dict[str, list[str]]:
    """A row for every name that any column has."""
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name, "–") for column in columns] for name in names}
