"""From a request and a budget to a plan, or to a refusal."""

from minnet.advice import advice
from minnet.memory import check_spill_folder, format_size
from minnet.notices import long_work, warn
from minnet.planning.layout import Layout
from minnet.planning.outside import yet_to_take
from minnet.planning.plan import Plan
from minnet.planning.refusal import check_host, check_outside, refusal
from minnet.planning.request import Request

SAFE_SHARE = 0.85  # of what is free: the default budget


@long_work("planning")
def make_plan(request: Request, *, to_run: bool) -> Plan:
    """The plan for one process alone; workers/fitting.py has that for several.

    The budget is the user's, or a share of what is free. The fastest layout within it is taken.
    A plan that is only to be read, with its budget and threads given, ignores this machine.
    """
    resources, budget = request.resources, request.resources.budget
    fit_machine = to_run or resources.threads is None or budget is None
    if fit_machine:
        request, free, limit = with_threads_that_fit(request)
    else:
        free, limit = _room(request, resources.most_threads)
    origin = ""  # a refusal says where a budget came from
    if budget is None:
        budget, origin = int(SAFE_SHARE * free), f"{SAFE_SHARE:.0%} of what {limit} allows"
    layout = request.layouts.within(budget)

    if layout and layout.peak > free:
        shortage = (
            advice("budget", format_size(budget).replace(" ", ""))
            + f" leads to a peak of {format_size(layout.peak)}, but {limit} allows only "
            + format_size(free)
        )
        if not fit_machine:
            warn(shortage + ", so on this machine the run would be planned for less.")
        elif request.layouts.within(free):
            warn(shortage + ". The plan is for that instead; the result is the same.")
    if fit_machine and (layout.peak if layout else budget) > free:
        budget, origin, layout = free, f"all that {limit} allows", request.layouts.within(free)
    if layout is None:
        if fit_machine and resources.backend.host_arrays:
            check_outside(request, request.layouts.minimum, *resources.backend.available(1))
        raise refusal(request, budget, origin, free if fit_machine else None)

    if layout.host_bytes and to_run:
        check_host(request, layout.host_bytes)
    uses_folder = resources.backend.host_arrays and (layout.spill_bytes or resources.spill_folder)
    if uses_folder and not (to_run and layout.spill_bytes):  # a run checks as it makes the file
        check_spill_folder(resources.spill_folder, layout.spill_bytes)
    return Plan(request, layout, budget)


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
            warn(
                f"{cause} leaves too little for "
                + advice("threads", resources.threads)
                + f". The plan is for {threads} instead; the result is the same."
            )
        request = request.with_resources(threads=threads)
    return request, free, limit


def _room(request: Request, threads: int) -> tuple[int, str]:
    """The bytes that this machine has free for an arena, and the name of what limits them."""
    free, limit = request.resources.backend.available(threads)
    return max(0, free - yet_to_take(request.layouts.workload, threads)), limit
