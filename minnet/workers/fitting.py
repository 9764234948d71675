"""Plans one worker, and checks that all those on a machine fit it together."""

from bisect import bisect_left

from minnet.advice import advice, joined, phrase
from minnet.errors import OutOfMemoryError
from minnet.memory import check_spill_folder, format_size
from minnet.planning import Plan
from minnet.planning.fitting import SAFE_SHARE, make_plan, with_threads_that_fit
from minnet.planning.layout import Layout
from minnet.planning.outside import INTERPRETER_BYTES, outside_bytes
from minnet.planning.refusal import any_of, budget_advice, refusal
from minnet.planning.request import Request

CONTEXT_BYTES = 640 * 2**20  # an allowance for a process's CUDA context and its margin


def plan_worker(request: Request, here: int, headroom: tuple[int, str] | None = None) -> Plan:
    """The plan of each of the `here` workers on this machine.

    `headroom` is the memory that they have between them, and what limits it, if already known.
    """
    resources = request.resources
    if not resources.backend.host_arrays:
        return _plan_on_cards(request, here if headroom else resources.backend.sharing(here))
    if headroom is None:
        request, _, _ = with_threads_that_fit(request)
        resources = request.resources
    free, limit = headroom or resources.backend.available(resources.most_threads)
    if limit == "ulimit -v":  # which each process has to itself
        free, limit = _apart(request, here, free)

    if resources.budget is not None and not request.layouts.within(resources.budget):
        raise refusal(request, resources.budget, "", None)
    budget = _budget(request, here, free)
    layout = request.layouts.nearest(budget)
    if here * layout.process_bytes() > free:
        raise _too_many(request, layout, here, free, limit)
    if layout.spill_bytes or resources.spill_folder:
        check_spill_folder(resources.spill_folder, here * layout.spill_bytes)
    return Plan(request, layout, max(budget, layout.peak))


def _plan_on_cards(request: Request, sharing: int) -> Plan:
    """Each worker plans as if alone, within its share of a card."""
    resources = request.resources
    if sharing > 1:
        free, limit = resources.backend.available(1)
        share = max(0, free // sharing - CONTEXT_BYTES)
        budget = resources.budget or int(SAFE_SHARE * share)
        if (needed := max(budget, request.layouts.nearest(budget).peak)) > share:
            raise OutOfMemoryError(
                f"{sharing} workers would share one card, and {limit} leaves each only "
                f"{format_size(share)}. Use one worker for each card, or a smaller budget.",
                needed=needed,
                budget=share,
            )
        request = request.with_resources(budget=resources.budget or needed)
    return make_plan(request, to_run=True)


def _apart(request: Request, here: int, addresses: int) -> tuple[int, str]:
    import psutil

    memory = int(psutil.virtual_memory().available)
    together = here * (addresses + INTERPRETER_BYTES)
    return (memory, "free memory") if memory < together else (together, "ulimit -v")


def _budget(request: Request, here: int, free: int) -> int:
    if request.resources.budget is not None:
        return request.resources.budget
    return int(SAFE_SHARE * _room(request, here, free))


def _room(request: Request, here: int, free: int) -> int:
    """The bytes left for each worker's arena."""
    beside = outside_bytes(request.layouts.workload, request.resources.most_threads)
    return max(0, free // here - sum(beside.values()) - INTERPRETER_BYTES)


def _too_many(
    request: Request, layout: Layout, here: int, free: int, limit: str
) -> OutOfMemoryError:
    each, remedies = layout.process_bytes(), []
    if count := _most_workers(request, here, free):
        elsewhere = request.resources.workers > here
        remedies.append(
            f"{count} workers on each machine" if elsewhere else advice("workers", count)
        )
    if smaller := request.layouts.within(_room(request, here, free)):
        remedies.append(budget_advice(smaller.peak))
    lines = [
        f"{here} workers need {format_size(here * each, up=True)} together, but {limit} allows "
        f"only {format_size(free)}.",
        f"Each takes {format_size(each, up=True)}: an arena of {format_size(layout.peak)}, "
        f"{format_size(INTERPRETER_BYTES)} for its interpreter, and the rest outside the arena.",
        any_of(remedies)
        if remedies
        else "No count of workers fits. Ask "
        + phrase("minnet.plan", "minnet plan")
        + " with "
        + advice("workers", 1)
        + " what would.",
    ]
    return OutOfMemoryError(joined("\n", lines), needed=here * each, budget=free)


def _most_workers(request: Request, here: int, free: int) -> int:
    """A count that fits where one more does not, or 0. Fewer workers have larger shares."""
    machines = max(1, request.resources.workers // here)

    def fits(count: int) -> bool:
        fewer = request.with_resources(workers=count * machines)
        budget = _budget(fewer, count, free)
        if count * machines == 1:  # a process alone plans for less by itself
            return fewer.layouts.within(min(budget, _room(fewer, 1, free))) is not None
        if fewer.resources.budget is not None and not fewer.layouts.within(budget):
            return False
        return count * fewer.layouts.nearest(budget).process_bytes() <= free

    counts = range(1, min(here, free // INTERPRETER_BYTES + 1))
    return bisect_left(counts, True, key=lambda count: not fits(count))
