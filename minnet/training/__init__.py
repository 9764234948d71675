"""From the arguments of `train` to a `Run`, in this order:

recipe      chooses the defaults, splits and scales the data, and makes a `request` to plan
loop        epochs, validation, the best epoch, and when to stop
objective   the steps of one epoch; `updating` moves the weights after each batch
keeper      when to save; `checkpoint` is the file, and `identity` tells one run from another
"""

from minnet.training.run import Epoch, Run
from minnet.training.steps import Update

__all__ = ["Epoch", "Run", "Update"]
