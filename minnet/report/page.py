"""HTML: a report as one file with its style, scripts and data inside, and the notebook views."""

import base64
import gzip
import hashlib
import html
from dataclasses import replace
from functools import cache
from importlib import resources
from typing import TYPE_CHECKING

from minnet.memory import format_size
from minnet.memory.arena import Arena, Block
from minnet.notices import counted
from minnet.planning.plans import Plan
from minnet.planning.summary import chunks_text, feature_notes, layer_rows, minimum_text
from minnet.report.legend import CURVES, GLOSSARY, KINDS
from minnet.report.record import NO_ROWS, Record, Samples, to_json
from minnet.training.run import Run, format_seconds
from minnet.training.scores import number_text, shortened

if TYPE_CHECKING:
    import jinja2


def report_page(record: Record, rows: bool) -> str:
    """Without `rows`, a table's rows are left out even if the record holds them."""
    run = record.run
    if run and run.samples.rows and not rows:
        run = replace(run, samples=Samples(note=NO_ROWS))
    drawn = {"run": run and vars(run) | {"samples": None}, "kinds": KINDS}  # samples need no script
    return whole_page(
        "report.html",
        ("map", "live", "budget", "quality", "main"),
        vars(record) | drawn,
        record=record,
        plan=record.plans[record.chosen],
        run=run,
        quality=run and run.quality,
    )


def whole_page(template: str, scripts: tuple[str, ...], data: object, **values: object) -> str:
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
    notes = chunks_text(plan) + feature_notes(plan)
    return _render("plan.html", plan=plan, rows=layer_rows(plan), notes=notes)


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
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "jinja2.Environment":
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
