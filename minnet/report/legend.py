"""The colours and the words that every view shares."""

from dataclasses import dataclass

from minnet.planning.summary import ENDINGS, TERMS

INK, MUTED, RULE = "#17202b", "#4d5966", "#d9dee5"
TRAINING, VALIDATION = "#1f4e9c", "#c8480c"
CURVES = {"loss": "Loss", "accuracy": "Accuracy", "mean_iou": "Mean IoU"}  # by history key


@dataclass(frozen=True)
class Kind:
    color: str
    ink: str  # for text on that colour
    meaning: str


# From the bottom of a stack to its top. The colours differ in lightness as well as hue, so that
# they stay apart for colour-blind readers.
KINDS = {
    "weights": Kind("#1f4e9c", "#ffffff", "what training changes, and the model keeps"),
    "optimizer": Kind("#56b4e9", INK, "what the optimizer remembers about each weight"),
    "gradients": Kind("#c8480c", "#ffffff", "the loss's slope for each weight and activation"),
    "activations": Kind("#f5c242", INK, "layers' outputs, many of them held for backward"),
    "caches": Kind("#9ed69e", INK, "the keys and values of the tokens so far, in generation"),
    "indices": Kind("#00826e", "#ffffff", "where each pooling window had its maximum"),
    "inputs": Kind("#4a1538", "#ffffff", "samples and targets, and the buffers they arrive in"),
    "scratch": Kind("#c3c8cf", INK, "kernels' working space, statistics and constant tables"),
}

# What a buffer is, by its name; or after a dot, by the last word of its name
MEANINGS = {
    "weights": "every layer's weights, in one flat vector",
    "best weights": "a copy of the best epoch's weights",
    "gradients": "one slope for each trained weight, to which every chunk adds its share",
    "mean": "Adam's running mean of each weight's gradient",
    "square": "Adam's running mean of each weight's squared gradient",
    "velocity": "SGD's momentum for each weight",
    "downhill": "SCG's copy of the negated gradient",
    "direction": "SCG's search direction",
    "origin": "SCG's copy of the weights, to return to after a trial step",
    "jacobian": "LM's J: the slope of each error by each weight, for one chunk at a time",
    "hessian": "J'J, LM's estimate of the curvature, which grows with the weights and not the data",
    "inverse cholesky": "a factor of the damped hessian's inverse, which solves for LM's step",
    "prefetch": "room for samples that are decoded ahead, while the arithmetic goes on",
    "exchange": "room for sums on their way between workers",
    ".gradients": "one layer's slopes, which go to the spill store as soon as they are complete",
    ".scratch": "working space, a row for each thread, in which no step leaves anything",
    ".carried": "an image's last rows, kept from one band for the next",
    ".cache": "the keys and values of the tokens so far, kept so that none is computed twice",
    **{f".{ending}": meaning for ending, meaning in ENDINGS.items()},
}

GLOSSARY = {
    "arena": "the one block of memory that a run takes; every buffer has a planned place in it",
    "peak": "the size of the arena: the most bytes alive at once, plus the gaps between them",
    "minimum": "the smallest budget that works with these options",
    "buffer": "a tensor's bytes, with an address and a lifetime",
    "step": "one kernel, such as a layer's forward or backward arithmetic",
    "batch": "the samples behind one update of the weights",
    "grain": "the samples in one kernel call; a chunk is a whole number of grains",
    **TERMS,
    "fused": "done inside the step of the layer before, so it needs no buffer of its own",
    "folded": "a batch norm with fixed statistics, applied through the convolution before it",
    "frozen": "left as it is by training, and so with no gradient and no optimizer state",
    "block": "a Sequential within the net, such as a transformer's: 1.0 is the first in block 1",
    "branch": "layers inside a Skip or a Residual: 6.body.0 is the first in layer 6's body",
    ".out, .dout": "a layer's output, and the loss's gradient with respect to it",
}
