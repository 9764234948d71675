"""Remembers the last plan, since planning takes far longer than predicting a few rows."""

from dataclasses import dataclass, fields

from minnet.planning.fitting import SAFE_SHARE, make_plan
from minnet.planning.layout import Layout
from minnet.planning.outside import MIB, yet_to_take
from minnet.planning.request import Inference

SMALL_ARENA = 1 * MIB  # asking the system what is free takes longer than a run as small as this


@dataclass(frozen=True)
class _Entry:
    key: tuple[object, ...]
    layout: Layout
    beside: int  # bytes that a run takes outside its arena

    def still_fits(self) -> bool:
        workload = self.layout.workload
        if self.layout.peak - workload.weights.nbytes <= SMALL_ARENA:
            return True
        free, _ = workload.xp.available(workload.resources.most_threads)
        return self.layout.peak <= SAFE_SHARE * (free - self.beside)


class LastPlan:
    """One model's. It holds offsets and steps, but no arena, thread or data.

    An entry never changes and is replaced whole, so threads and forked processes need no lock.
    """

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def layout_for(self, request: Inference) -> Layout:
        key, entry = _key(request), self._entry
        if entry and entry.key == key and entry.still_fits():
            return entry.layout
        layout = make_plan(request, to_run=True).layout
        # A slower one may owe to a shortage that will pass, and mixed sizes are their data's own.
        if layout.slowdown == 1 and not request.source.own_sizes:
            workload = layout.workload
            beside = yet_to_take(workload, layout.threads)
            workload.sources.clear()
            workload.windows.clear()
            self._entry = _Entry(key, layout, beside)
        return layout


def _key(request: Inference) -> tuple[object, ...]:
    """All that the plan depends on. For one model, the network follows from the samples' shape."""
    source = request.source
    names = [field.name for field in fields(request) if field.name not in ("network", "source")]
    return (
        [getattr(request, name) for name in names],
        (len(source), source.own_sizes, source.slow, source.parallel, source.outside()),
        (source.x_shape, source.x_dtype, source.x_scale, source.y_shape, source.y_dtype),
    )
