"""`minnet demo`: the three promises, on data made on the spot."""

from typing import Annotated

import numpy as np

import minnet
from minnet.advice import for_the_shell
from minnet.backend import using
from minnet.cli.flags import Overwrite, option
from minnet.cli.reporting import report_path
from minnet.cli.terminal import Result, Terminal
from minnet.cli.training import model_scores, run_figures
from minnet.memory import format_size
from minnet.training import Run

ROWS, COLUMNS = 500, 5626
TABLE_BUDGET = "4MiB"
OUT = "The report: an .html file, or a folder. Default: minnet-demo.html."


def demo(
    terminal: Terminal,
    out: Annotated[str | None, option("--out -o", "FILE", OUT)] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Plan and train two small nets, and write a report. It needs no files."""
    page = report_path(out, "minnet-demo.html", overwrite)
    with using("numpy"):  # the budgets are chosen for the CPU
        runs = {"segnet": _segnet(terminal), "scg": _scg(terminal)}
    terminal.say("\n3. Each arena recorded the peak that its plan gave beforehand.\n")
    header = ["net", "budget", "planned bytes", "recorded bytes", "epochs", "validation accuracy"]
    terminal.table(header, [_row("SegNet", runs["segnet"]), _row("SCG", runs["scg"])])
    runs["segnet"].report(page)
    terminal.say(f"\nTo see where each of the SegNet's bytes went, open {page}")
    return {**{name: run_figures(run) for name, run in runs.items()}, "report": page}


def _segnet(terminal: Terminal) -> Run:
    net, data = minnet.segnet((16, 16)), minnet.synthetic(80, (24, 32, 3), 4, masks=True)
    recipe = {"optimizer": minnet.Adam(lr=0.02), "batch_size": 16, "epochs": 12, "validation": 0.15}
    roomy = minnet.plan(net, data, **recipe)
    budget = (roomy.peak + 3 * roomy.minimum) // 4
    terminal.say(
        f"1. A small SegNet on {len(data)} made-up images. Given room it takes "
        f"{format_size(roomy.peak)}; here it gets {format_size(budget)}.\n"
    )
    terminal.say(for_the_shell(str(minnet.plan(net, data, **recipe, budget=budget))))
    return minnet.train(net, data, **recipe, budget=budget, progress=terminal.has_bar)


def _scg(terminal: Terminal) -> Run:
    terminal.say(
        f"\n2. A feedforward net, by scaled conjugate gradient, on {ROWS} x {COLUMNS:,} inputs "
        f"({format_size(4 * ROWS * COLUMNS)}) with a budget of {TABLE_BUDGET}."
    )
    random, labels = np.random.default_rng(0), np.arange(ROWS) % 4
    patterns = 0.15 * random.standard_normal((4, COLUMNS), np.float32)  # faint, under the noise
    inputs = patterns[labels] + random.standard_normal((ROWS, COLUMNS), np.float32)
    options = {"budget": TABLE_BUDGET, "epochs": 25, "validation": 0.15, "task": "classification"}
    net = minnet.feedforward(10)
    return minnet.train(net, (inputs, labels), **options, progress=terminal.has_bar)


def _row(name: str, run: Run) -> list[object]:
    peaks = [f"{run.plan.peak:,}", f"{run.memory.peak:,}"]
    accuracy = f"{model_scores(run)['val_accuracy']:.1%}"
    return [name, format_size(run.plan.budget), *peaks, run.epochs, accuracy]
