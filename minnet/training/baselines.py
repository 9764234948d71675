"""What a run's score is set beside: a guess that ignores the inputs, and a linear model."""

import math
from typing import Any

import numpy as np

from minnet.data import Dataset
from minnet.data.fitting import pieces
from minnet.data.scaling import Statistics
from minnet.model.model import Model
from minnet.training.scores import Scores, number_text

LEAST_R2 = 0.01  # a model that explains less of the variance has learnt nothing of use


def guess_scores(model: Model, data: Dataset) -> dict[str, float]:
    """Of always answering with this data's commonest class, or with its mean."""
    if data.classes is not None:
        counts = data.class_counts().counts
        share = float(counts.max() / max(1, counts.sum()))
        overlap = {"mean_iou": share / max(1, int(np.count_nonzero(counts)))} if data.masks else {}
        return {"accuracy": share, **overlap}
    targets = Statistics(pieces(data, targets=True), model.schema.outputs)
    if model.loss.yes_no:
        return {"accuracy": float(np.maximum(targets.mean, 1 - targets.mean).mean())}
    return {"rmse": float(np.sqrt(targets.squares / targets.count).mean()), "r2": 0.0}


def compared(own: dict[str, Any], baselines: Scores, data: Dataset, part: str) -> list[str]:
    """Sentences that set the scores on this `part` of the data beside the baselines'."""
    lines = []
    if guess := baselines.get("guess"):
        answer = "mean" if "rmse" in guess else "commonest class"
        lines.append(f"Always guessing the {answer} gives {_figures(guess, data)}.")
    if linear := baselines.get("linear"):
        where = "the same rows" if part == "folds" else f"the folds (not the {part} data)"
        lines.append(
            f"A linear model gives {_figures(linear, data)} on {where}, "
            f"and a loss of {linear['loss']:.4g}."
        )
    if guess and not _is_better(own, guess, data):
        lines.append("This model is no better than guessing.")
    return lines


def _figures(scores: dict[str, Any], data: Dataset) -> str:
    if "rmse" not in scores:
        overlap = f" and a mean IoU of {scores['mean_iou']:.3f}" if data.masks else ""
        return f"an accuracy of {scores['accuracy']:.1%}{overlap}"
    if data.target_shape and data.target_shape[-1] > 1:  # each target may have its own units
        return f"a mean R2 of {scores['r2']:.3f}"
    return f"an RMSE of {number_text(scores['rmse'])}"


def _is_better(own: dict[str, Any], guess: dict[str, Any], data: Dataset) -> bool:
    """By more than chance gives, where the samples say how much that is."""
    if "rmse" in guess:
        return bool(own["r2"] > LEAST_R2)
    if "mean_iou" in own and "mean_iou" in guess:  # a rare class can be worth some accuracy
        return bool(own["mean_iou"] > guess["mean_iou"] * 1.001)
    share, answers = guess["accuracy"], len(data) * math.prod(data.target_shape or ())
    return bool(own["accuracy"] > share + math.sqrt(share * (1 - share) / answers))
