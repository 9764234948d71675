"""Says why work does not fit, and what would. Every remedy has been planned, and fits."""

from minnet.advice import advice, joined, phrase
from minnet.backend import system
from minnet.errors import OutOfMemoryError, StorageError
from minnet.memory import check_spill_folder, format_size
from minnet.nets.bands import USUAL_ROWS, choose_bands, in_the_way
from minnet.planning.outside import yet_to_come
from minnet.planning.plan import Plan
from minnet.planning.request import Request, largest_batch
from minnet.planning.summary import at_the_peak, bands_text


def refusal(request: Request, budget: int, origin: str, free: int | None) -> OutOfMemoryError:
    """`origin` is that of a budget that the user did not give. `free` bounds any it offers."""
    leanest, xp = request.layouts.nearest(budget), request.resources.backend
    if free is not None and xp.host_arrays:
        _check_outside(request, leanest.peak, *xp.available(1))
    needed, given = format_size(leanest.peak, up=True), format_size(budget)
    if needed == given:
        needed, given = f"{leanest.peak:,} bytes", f"{budget:,} bytes"
    plan = Plan(request, leanest, budget)
    remedies = _remedies(request, budget, plan.grain)
    if free is None or leanest.peak <= free:
        remedies.insert(0, budget_advice(leanest.peak))
    lines = [
        f"{request.purpose} needs at least {needed}, and the budget is {given}"
        + (f" ({origin})." if origin else "."),
        *bands_text(plan),
        *at_the_peak(plan),
        any_of(remedies)
        if remedies
        else "No option makes it fit. Free some memory, or use a smaller net or smaller images.",
    ]
    if not plan.band_rows and (site := in_the_way(request.network)):
        lines.append(
            f"Layer {site.position} ({type(site.layer).__name__}) needs whole images, as it does "
            "not set `reach`. If it did, a large image could be taken in bands of rows."
        )
    return OutOfMemoryError(joined("\n", lines), needed=leanest.peak, budget=budget)


def _check_outside(request: Request, arena: int, free: int, limit: str) -> None:
    """Refuse a run if it is not the `arena`, but something beside it, that overfills the host."""
    beside = yet_to_come(request.layouts.workload, threads=1)
    use, needed = max(beside, key=beside.__getitem__), arena + sum(beside.values())
    if needed > free and beside[use] > arena and (cure := request.about_outside(use)):
        raise OutOfMemoryError(
            f"{request.purpose} needs {format_size(beside[use], up=True)} outside its arena for "
            f"the {use}, and {limit} allows only {format_size(free)} in all. " + cure,
            needed=needed,
            budget=free,
        )


def check_host(request: Request, needed: int) -> None:
    """A device's run pins host memory, which the system cannot take back if it runs short."""
    free, limit = system.available_memory()
    _check_outside(request, needed, free, limit)
    if needed > free:
        raise OutOfMemoryError(
            f"{request.purpose} needs {format_size(needed, up=True)} of host memory for its inputs "
            f"and what it spills, and {limit} allows only {format_size(free)}. Raise the budget so "
            "that less is spilled, lower "
            + phrase("batch_size", "--batch-size")
            + ", or free some "
            "host memory.",
            needed=needed,
            budget=free,
        )


def budget_advice(peak: int) -> str:
    """The budget that holds this peak, rounded up."""
    return advice("budget", format_size(peak, up=True).replace(" ", ""))


def any_of(remedies: list[str]) -> str:
    return "Any one of these fits: " + joined("; ", remedies) + "."


def _remedies(request: Request, budget: int, grain: int) -> list[str]:
    resources, remedies = request.resources, []
    if not resources.spill:
        remedies += _spilling(request.with_resources(spill=True), budget)
    if request.batch_size and (batch := largest_batch(request, budget)):
        remedies.append(advice("batch_size", batch))
    ways: dict[str, Request] = {}
    if not resources.recompute:
        ways[advice("recompute", True)] = request.with_resources(recompute=True)
    if resources.force:
        ways[phrase("force=None", "no --force")] = request.with_resources(force={})
    if resources.reference:
        ways[advice("reference", False)] = request.with_resources(reference=False)
    remedies += [text for text, way in ways.items() if way.layouts.within(budget)]

    chunk = grain // 2
    if chunk and request.with_resources(chunk_size=1).layouts.within(budget):
        while chunk > 1 and not request.with_resources(chunk_size=chunk).layouts.within(budget):
            chunk //= 2
        remedies.append(
            advice("chunk_size", chunk) + " (below one grain, so the rounding may differ)"
        )
    remedies += _narrower_bands(request, budget)
    others = request.other_ways()
    return remedies + [text for text, way in others.items() if way.layouts.within(budget)]


def _narrower_bands(request: Request, budget: int) -> list[str]:
    """Bands where there are none, or fewer rows in each; with spilling, if that is needed too."""
    resources = request.resources
    for asked in (USUAL_ROWS, 1):
        rows = choose_bands(request.network, resources.backend, asked).rows
        if not rows:
            continue
        banded = request.with_resources(band_rows=rows)
        text = advice("band_rows", rows) + " (so the rounding may differ)"
        if banded.layouts.within(budget):
            return [text]
        alone = resources.spill or request.with_resources(spill=True).layouts.within(budget)
        if not alone and (spills := _spilling(banded.with_resources(spill=True), budget)):
            return [text + " with " + spills[0]]
    return []


def _spilling(request: Request, budget: int) -> list[str]:
    layout = request.layouts.within(budget)
    if layout is None:
        return []
    store = "disk" if request.resources.backend.host_arrays else "host memory"
    try:
        if store == "disk":
            check_spill_folder(None, layout.spill_bytes)
        elif layout.spill_bytes > system.available_memory().bytes:
            return []
    except StorageError:
        return []
    size = format_size(layout.spill_bytes, up=True)
    return [
        advice("spill", True)
        + f" (needs {format_size(layout.peak, up=True)}, and {size} of {store})"
    ]
