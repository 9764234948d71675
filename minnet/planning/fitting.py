"""From a request and a budget to a plan, or to a refusal."""

from minnet.advice import advice
from minnet.memory import check_spill_folder, format_size
from minnet.notices import long_work, warn
from minnet.planning.layout import Layout
from minnet.planning.outside import yet_to_take
from minnet.planning.plan import Plan
from minnet.planning.refusal import check_host, refusal
from minnet.planning.request import Request

SAFE_SHARE = 0.85  # of what is free: the default budget
INSTEAD = ". The plan is for {} instead; the result is the same."


@long_work("planning")
def make_plan(request: Request, *, to_run: bool) -> Plan:
    """The plan for one process alone; workers/fitting.py has that for several.

    The budget is the user's, or a share of what is free. The fastest layout within it is taken.
    A plan that is only to be read, with its budget and threads given, ignores this machine.
    """
    budget, origin, free = request.resources.budget, "", None
    if to_run or budget is None or request.resources.threads is None:
        request, free, limit = with_threads_that_fit(request)
        budget, origin = _budget_within(request, free, limit)
    layout = request.layouts.within(budget)
    if layout is None:
        raise refusal(request, budget, origin, free)
    if free is None:
        free, limit = _room(request, request.resources.most_threads)
        if layout.peak > free:
            later = ", so on this machine the run would be planned for less."
            warn(_shortage(budget, layout, free, limit) + later)
    _check_stores(request, layout, to_run)
    return Plan(request, layout, budget)


def _budget_within(request: Request, free: int, limit: str) -> tuple[int, str]:
    """The budget on this machine; and for a refusal, where it came from if not from the user."""
    budget = request.resources.budget
    if budget is None:
        return int(SAFE_SHARE * free), f"{SAFE_SHARE:.0%} of what {limit} allows"
    layout = request.layouts.within(budget)
    if (layout.peak if layout else budget) <= free:
        return budget, ""
    if layout and request.layouts.within(free):
        warn(_shortage(budget, layout, free, limit) + INSTEAD.format("that"))
    return free, f"all that {limit} allows"


def _shortage(budget: int, layout: Layout, free: int, limit: str) -> str:
    peak = f" leads to a peak of {format_size(layout.peak)}, but {limit} allows only "
    return advice("budget", format_size(budget).replace(" ", "")) + peak + format_size(free)


def _check_stores(request: Request, layout: Layout, to_run: bool) -> None:
    """A device's host memory, or the spill folder. A run checks that as it makes the file."""
    folder, nbytes = request.resources.spill_folder, layout.spill_bytes
    if not request.resources.backend.host_arrays:
        if to_run and layout.host_bytes:
            check_host(request, layout.host_bytes)
    elif (nbytes or folder) and not (to_run and nbytes):
        check_spill_folder(folder, nbytes)


def with_threads_that_fit(request: Request) -> tuple[Request, int, str]:
    """The request, with fewer threads if need be; the bytes left for its arena; and their limit.

    Threads take memory of their own, and far more address space. They are halved until they leave
    the arena enough, and at least half of what one thread would. If even one thread leaves too
    little, the bytes returned are those that it leaves, so that a refusal tells the whole truth.
    """
    resources, layouts = request.resources, request.layouts
    share = SAFE_SHARE if resources.budget is None else 1

    def layout_in(free: int) -> Layout | None:
        return layouts.within(min(int(share * free), resources.budget or free))

    threads = resources.most_threads
    free, limit = _room(request, threads)
    if threads == 1 or ((layout := layout_in(free)) and layout.slowdown == 1):
        return request, free, limit
    most, tightest = _room(request, 1)
    if not layout_in(most):
        return request, most, tightest
    while threads > 1 and not (free >= min(most / 2, resources.budget or most) and layout_in(free)):
        threads, cause = threads // 2, limit
        free, limit = _room(request, threads)
    if threads < resources.most_threads:
        if resources.threads:
            asked = advice("threads", resources.threads)
            warn(f"{cause} leaves too little for " + asked + INSTEAD.format(threads))
        request = request.with_resources(threads=threads)
    return request, free, limit


def _room(request: Request, threads: int) -> tuple[int, str]:
    """The bytes that this machine has free for an arena, and the name of what limits them."""
    free, limit = request.resources.backend.available(threads)
    return max(0, free - yet_to_take(request.layouts.workload, threads)), limit
