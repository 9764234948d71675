"""From a net, the shapes of its data and a budget to a `Plan`, or to a refusal.

    Request     what the user asks for                      request.py
    Workload    the programs and residents that it needs    workload.py
    Layout      an address for each of their buffers        layout.py

fitting.py takes the fastest layout within the budget, and a `Plan` shows it to the user.
"""

from minnet.planning.plan import Buffer, Plan

__all__ = ["Buffer", "Plan"]
