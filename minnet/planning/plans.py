"""The plan that users get: its figures, and the ways to show them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from minnet import older
from minnet.memory import format_size
from minnet.planning.figures import Figures
from minnet.planning.request import Request
from minnet.planning.summary import summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Plan(Figures):
    """What `minnet.plan` returns: a place for every byte of a run, before any is allocated."""

    def alternatives(self) -> Iterator["Plan"]:
        """The plan for every budget, from the largest peak down to `minimum`."""
        return (Plan(self.request, layout, layout.peak) for layout in self.request.layouts)

    def explain(self, name: str) -> str:
        """A buffer's size as arithmetic, with the reasons. A kind, like "optimizer", works too."""
        from minnet.report import explain

        return explain(self, name)

    def plot(self) -> "Figure":
        """The arena map, above the live bytes by kind."""
        from minnet.report import plot_plan

        return plot_plan(self)

    def report(self, path: str | os.PathLike[str]) -> Path:
        """Write one HTML file that works offline."""
        from minnet.report import write_report

        return write_report(self, path)

    def _repr_html_(self) -> str:
        from minnet.report import plan_html

        return plan_html(self)

    def __str__(self) -> str:
        return summary(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.request.purpose}: peak {format_size(self.peak)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Steps hold functions that do not pickle, so a copy is planned afresh."""
        return _unpickle, (replace(self.request), max(self.budget, self.peak))


def _unpickle(request: Request, budget: int) -> Plan:
    return Plan(request, request.layouts.nearest(budget), budget)


_planned_again = older.planned_again  # which the pickles of 0.2 look for here
