"""A GPU's own forms of the operations marked `@fusible`, each in one or two launches.

Python takes longer to launch a small kernel than the card takes to run it, and every launch reads
and writes device memory. Each function here takes the arguments of its composed form in kernels/,
which says what they mean. It does all its samples at once, so it has no use for that form's blocks
and scratch: a `Kernel` takes from `**given` only what it declares.
"""

from minnet.backend.cuda.fused import updates
from minnet.backend.cuda.fused.kernel import FUSED

__all__ = ["FUSED", "updates"]
