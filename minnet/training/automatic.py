"""The recipe that a table gets by default, through `train`, the shell and the estimators alike.

It is chosen from the size of the problem and never from the budget, which must not change a result.
"""

from collections.abc import Mapping
from typing import Any

from minnet.data import Dataset
from minnet.model.explaining import is_table
from minnet.nets import Sequential
from minnet.optim import Adam, AdamW, Optimizer

FOLDS = 5
FEWEST_FOR_FOLDS, FEWEST_FOR_SPLIT = 10, 30  # rows: fewer have none to spare
MOST_ROWS, MOST_CELLS = 10_000, 5_000_000  # past which one split and batches learn sooner
PATH_EPOCHS = 60  # at each weight decay, since each goes on from the last one's weights
IN_BATCHES = {"optimizer": Adam(lr=0.01), "epochs": 200, "patience": 20}  # few rows make few steps
FOR_LARGE_TABLES = {
    "optimizer": Adam(),
    "batch_size": 128,
    "epochs": 200,
    "validation": 0.1,
    "patience": 10,
}
TOKEN_BATCH, RATE_BY_WIDTH, MOST_RATE, FINE_TUNING = 12, 0.192, 0.003, 4


def is_left_open(data: Dataset, options: Mapping[str, Any]) -> bool:
    """Whether this is a table, and nothing is named that asks for one net trained just so."""
    named = ("optimizer", "epochs", "validation")
    return is_table(data) and all(options.get(name) is None for name in named)


def is_large(data: Dataset) -> bool:
    return len(data) > MOST_ROWS or len(data) * data.input_shape[0] > MOST_CELLS


def tries_folds(data: Dataset, options: Mapping[str, Any]) -> bool:
    """Whether folds are named, or are the default for a net that SCG can train."""
    if options.get("folds") is not None:
        return bool(options["folds"])
    suits = is_left_open(data, options) and len(data) >= FEWEST_FOR_FOLDS and not is_large(data)
    return suits and options.get("workers") in (None, 1)


def usual_net(data: Dataset, options: Mapping[str, Any]) -> tuple[tuple[int, ...], str]:
    """`feedforward`'s arguments, where none are given. With folds, other nets are tried too."""
    if is_left_open(data, options) and is_large(data) and not options.get("folds"):
        return (128, 128), "relu"
    return (10,), "tanh"


def table_defaults(data: Dataset, given: Mapping[str, Any], usual: Optimizer) -> dict[str, Any]:
    """For the options that are not `given`. `usual` is the optimizer that the net would get."""
    path = {"epochs": PATH_EPOCHS} if tunes_decay(usual) else {}
    if given.get("folds"):
        return {"net_shape": "wider", **path}
    if "validation" in given or not is_left_open(data, given):  # which may have been 0
        return {}
    if is_large(data):
        return FOR_LARGE_TABLES
    if path and tries_folds(data, given):
        return {"folds": FOLDS, "net_shape": "same", **path}
    batches = {} if usual.whole_set else IN_BATCHES
    return batches | ({"validation": 0.15} if len(data) >= FEWEST_FOR_SPLIT else {"patience": None})


def token_defaults(net: Sequential, given: Mapping[str, Any], is_trained: bool) -> dict[str, Any]:
    """For text. A wider net needs a lower rate, and so does one that is trained already."""
    first = next(net.every_layer())
    if "optimizer" in given or not first.takes_tokens:
        return {"batch_size": TOKEN_BATCH}
    width = first.output_shape((1,))[-1]
    lr = min(RATE_BY_WIDTH / width, MOST_RATE) / (FINE_TUNING if is_trained else 1)
    return {"optimizer": AdamW(lr, beta2=0.99), "clip": 1.0, "batch_size": TOKEN_BATCH}


def tunes_decay(optimizer: Optimizer) -> bool:
    """SCG and LM come to rest in a minimum, which their weight decay alone then decides."""
    unset = vars(optimizer).get("weight_decay") == 0
    return optimizer.whole_set and unset and not optimizer.regularised
