"""The budgets at which the report's slider stops."""

from minnet.memory import format_size, parse_size
from minnet.planning import Plan
from minnet.planning.request import Request

BOUNDLESS = 2**62
MOST_STOPS = 12  # unless there are more powers of two
MOST_SPILLING_STOPS = 4
MOST_STEPS = 1500  # a longer plan takes so long to find that the slider gets only its two ends


def slider_stops(plan: Plan) -> list[Plan]:
    """Real plans by rising budget, `plan` among them. Below the minimum they spill."""
    request, quick = plan.request, len(plan.steps) <= MOST_STEPS
    stops = _stops(request, request.layouts.nearest(BOUNDLESS).peak, MOST_STOPS, quick)
    if quick and not request.resources.spill:
        spilling = _stops(request.with_resources(spill=True), plan.minimum, MOST_SPILLING_STOPS)
        stops += [stop for stop in spilling if stop.budget < plan.minimum]
    others = [stop for stop in stops if format_size(stop.budget) != format_size(plan.budget)]
    if {stop.peak for stop in others} <= {plan.peak}:
        return [plan]
    return sorted([*others, plan], key=lambda stop: stop.budget)


def _stops(request: Request, enough: int, most: int, every: bool = True) -> list[Plan]:
    """The minimum, every power of two, and the round budgets between that give another plan."""
    least = parse_size(format_size(request.layouts.minimum, up=True))
    stops = [Plan(request, request.layouts.nearest(least), least)]
    budgets = round_budgets(least, enough, most)
    for budget in budgets if every else budgets[-1:]:
        layout = request.layouts.nearest(budget)
        if layout.peak != stops[-1].peak or budget.bit_count() == 1:
            stops.append(Plan(request, layout, budget))
    return stops


def round_budgets(above: int, enough: int, most: int) -> list[int]:
    """Budgets from just `above` one size to the first that is `enough`.

    They are the powers of two, and the halves or quarters between those if `most` leaves room.
    """
    for binary_digits in (3, 2, 1):
        budgets, budget = [], above
        while budget < enough:
            stride = 2 ** max(0, budget.bit_length() - binary_digits)
            budget = (budget // stride + 1) * stride
            budgets.append(budget)
        if len(budgets) <= most:
            break
    return budgets
