"""The sums that a loss leaves behind, and the scores that the host makes of them.

Sums over different samples may be added. They are float64, and stay in the arena by these names:

    LOSS    the four `Totals`
    BATCH   (batch_sums, K), for a loss such as Dice that is made from sums over the batch
    COUNTS  (3, K), for each class: its rows, the rows guessed to be it, and those that are both
"""

import math
from typing import NamedTuple

import numpy as np

from minnet.backend import Array

LOSS, BATCH, COUNTS = SUMS = "loss totals", "dice sums", "class counts"


class Totals(NamedTuple):
    """Sums over some samples, in the order in which a loss kernel writes them."""

    loss: float = 0.0
    weight: float = 0.0  # what to divide the loss by: the count of targets, or their class weights
    right: float = 0.0  # labels that the net guessed
    labelled: float = 0.0

    @property
    def mean_loss(self) -> float:
        return self.loss / self.weight if self.weight else math.nan

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))


def overlap_scores(counts: Array) -> dict[str, Array]:
    """A class that is neither present nor guessed has NaN scores, and is not in the means."""
    true, guessed, right = counts
    with np.errstate(invalid="ignore"):
        iou, dice = right / (true + guessed - right), 2 * right / (true + guessed)
        return {
            "mean_iou": float(np.nansum(iou) / np.isfinite(iou).sum()),
            "mean_dice": float(np.nansum(dice) / np.isfinite(dice).sum()),
            "iou": iou,
            "dice": dice,
            "precision": right / guessed,
            "recall": right / true,
        }
