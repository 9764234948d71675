"""How each backend makes layers fast. Nothing here is needed to understand minnet.

A backend's `Table` goes from a layer, or a chain of two, to a function that writes quicker steps
for it or declines. What it leaves out runs as it is written in layers/, and `reference=True` leaves
out everything. The files here suit any backend; cpu/ and cuda/ hold the tables, and the rest.
"""

from importlib import import_module

from minnet.backend import Backend
from minnet.nets.forms import Table


def table_for(xp: Backend) -> Table:
    table: Table = import_module(f"{__name__}.{xp.tuning}").TABLE
    return table
