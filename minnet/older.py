"""All that opens what earlier versions of minnet stored. The rest knows only today's forms."""

import math
from typing import Any

# Checkpoints


def run_record(run: dict[str, Any], position: dict[str, Any]) -> dict[str, Any]:
    """Up to 0.2, a checkpoint held part of its recipe, and not which options were defaults."""
    if "options" not in run:
        return run
    old, rates = run["options"], position["rates"]
    validation, patience = old["validation"], old["patience"]
    watched = "val_loss" if validation else "loss"
    optimizer = {"name": old["optimizer"], **run["optimizer"]} | ({"lr": rates[0]} if rates else {})
    schedule, _, length = (old.get("schedule") or "").partition(" over ")  # "cosine over 9 epochs"
    recipe = old | {
        "loss": old.get("loss") or ("cross_entropy" if old["task"] == "classification" else "mse"),
        "optimizer": ({} if old["optimizer"] == "LM" else {"weight_decay": 0.0}) | optimizer,
        "schedule": schedule or None,
        "epochs": int(length.removesuffix(" epochs")) if length else None,
        "monitor": old.get("monitor") or (watched if patience else "last"),
        "split": "rows",
    }
    defaults_since_changed = ["patience", "task", "monitor", "split"]
    return run | {"recipe": recipe, "chosen": defaults_since_changed}


def position(saved: dict[str, Any], scores: list[str]) -> dict[str, Any]:
    """0.1 did not record the mean IoU, so its epochs get NaN."""
    match saved:
        case {"history": {"loss": list(losses)} as history} if "val_mean_iou" in scores:
            history.setdefault("val_mean_iou", [math.nan] * len(losses))
    return saved
