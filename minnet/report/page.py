"""HTML: reports and comparisons, each one file with all inside it, and the notebook views."""

import base64
import gzip
import hashlib
import html
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import Any

from minnet.errors import UsageError
from minnet.memory import format_size
from minnet.memory.arena import Arena, Block
from minnet.notices import counted
from minnet.planning import Plan
from minnet.planning.summary import layer_rows, minimum_text
from minnet.report.explanation import map_notes
from minnet.report.legend import CURVES, GLOSSARY, KINDS
from minnet.report.record import NO_ROWS, Record, RunRecord, Samples, to_json
from minnet.training.run import Run, format_seconds
from minnet.training.scores import number_text, shortened


def report_page(record: Record, rows: bool) -> str:
    """Without `rows`, a table's rows are left out even if the record holds them."""
    run = record.run
    if run and run.samples.rows and not rows:
        run = replace(run, samples=Samples(note=NO_ROWS))
    present = {tensor.kind for tensor in record.tensors}
    kinds = {name: kind for name, kind in KINDS.items() if name in present}
    drawn = {"run": run and vars(run) | {"samples": None}, "kinds": kinds}  # samples need no script
    return _whole_page(
        "report.html",
        ("map", "live", "budget", "quality", "main"),
        vars(record) | drawn,
        record=record,
        kinds=kinds,
        plan=record.plans[record.chosen],
        run=run,
        quality=run and run.quality,
    )


def comparison_page(records: dict[str, Record]) -> str:
    """`records` are by the names that the page calls them."""
    runs = {name: record.run for name, record in records.items() if record.run}
    if plans := records.keys() - runs.keys():
        raise UsageError(f"only runs can be set side by side, and {min(plans)} is a plan")
    # Records of early releases have only a few facts in place of a recipe.
    settings = _rows([(one.recipe or one.facts) | one.versions for one in records.values()])
    return _whole_page(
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


def _whole_page(template: str, scripts: tuple[str, ...], data: object, **values: object) -> str:
    """`data` is for the scripts, and `values` are for the template."""
    script = "\n".join(_asset(f"{name}.js") for name in ("helpers", "charts", "curves", *scripts))
    # Plans resemble each other, so they compress well; and base 64 cannot end a script element.
    packed = gzip.compress(to_json(data).encode(errors="replace"), 6, mtime=0)
    return _render(
        template,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(packed).decode(),
        **values,
    )


def plan_html(plan: Plan) -> str:
    """What a notebook shows for a plan: the peak by kind, and the layers."""
    return _render("plan.html", plan=plan, rows=layer_rows(plan), notes=map_notes(plan))


def run_html(run: Run) -> str:
    """What a notebook shows for a run: its summary."""
    return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(run))}</pre>'


def arena_html(arena: Arena) -> str:
    """What a notebook shows for an arena: its blocks and gaps."""
    gaps = [Block("(free)", gap.start, len(gap), kind="") for gap in arena.gaps]
    return _render("arena.html", arena=arena, rows=arena.blocks + gaps)


def _asset(name: str) -> str:
    return (resources.files("minnet.report") / "assets" / name).read_text(encoding="utf-8")


def _render(template: str, **values: object) -> str:
    return str(_environment().get_template(template).render(values))


@cache
def _environment() -> Any:
    """It escapes every value, so that users' names stay text."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, seconds=format_seconds, counted=counted)
    environment.filters.update(commas="{:,}".format, figure=number_text, shortened=shortened)
    environment.globals.update(kinds=KINDS, curves=CURVES, glossary=GLOSSARY)
    environment.globals.update(minimum_text=minimum_text)
    return environment
