"""Schedules and runs a list of steps. Nothing here knows what a layer is. Read in this order:

steps      tensors, and the steps that read and write them
program    cuts the steps into passes
schedule   the records that the next two fill in: entries, buffers and passes
scheduler  lists each pass's steps, with whatever is recomputed, spilled or loaded
lifetimes  gives each buffer a size, a first step and a last
planner    takes the fastest schedule that packs into the budget
runner     turns a schedule into a list of calls, and makes them

Each of the other files answers one question that those leave open, and can wait.
"""

from minnet.engine.planner import Planner
from minnet.engine.program import Program
from minnet.engine.runner import Times
from minnet.engine.schedule import Schedule
from minnet.engine.steps import KINDS, Band, Batch, Job, Scratch, Step, Tensor

__all__ = [
    "KINDS",
    "Band",
    "Batch",
    "Job",
    "Planner",
    "Program",
    "Schedule",
    "Scratch",
    "Step",
    "Tensor",
    "Times",
]
