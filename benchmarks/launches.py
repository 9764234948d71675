"""What one training step asks of a GPU: launches, and bytes moved. It needs no GPU.

    python benchmarks/launches.py          every row
    python benchmarks/launches.py vgg16    one of them

The simulator counts the calls that the CuPy backend makes, and skips their arithmetic. A kernel is
also a product, a copy or a fill, and "Moved" adds up the arrays that each reads and writes. The
host's calls are launches of graphs, uploads, downloads and events.
"""

import argparse
import logging
from dataclasses import asdict

import minnet
from minnet.backend import get_backend
from minnet.memory import format_size

STEPS = 2  # in an epoch
MASKS = minnet.synthetic(STEPS * 16, (256, 256, 3), 11, masks=True)
PHOTOS = minnet.synthetic(STEPS * 64, (224, 224, 3), 10)
DIGITS = minnet.synthetic(STEPS * 128, (28, 28, 1), 10)
VGG = minnet.segnet("vgg16")
CASES = {  # title, net, data, card
    "vgg16": ("VGG16 SegNet, 16 x 256x256", VGG, MASKS, "sim"),
    "vgg16-spill": ("the same on 1 GiB, spilling", VGG, MASKS, "sim:gt650m"),
    "basic": ("SegNet-Basic, 16 x 256x256", minnet.segnet("basic"), MASKS, "sim"),
    "unet": ("U-Net, 16 x 256x256", minnet.unet(), MASKS, "sim"),
    "resnet18": ("ResNet-18, 64 x 224x224", minnet.resnet18(), PHOTOS, "sim"),
    "cnn": ("cnn((32, 64)), 128 x 28x28", minnet.cnn((32, 64)), DIGITS, "sim"),
}


def one_step(net, data, backend):
    """The counts of an average Adam step in the second epoch, and the run's plan."""
    xp, seen = get_backend(backend), []
    xp.card.dry = True
    try:
        run = minnet.train(
            net,
            data,
            epochs=2,
            batch_size=len(data) // STEPS,
            backend=xp,
            spill=True,
            progress=False,
            callbacks=lambda _: seen.append(asdict(xp.card.counts)),
        )
    finally:
        xp.card.dry = False
    first, second = seen
    return {name: (second[name] - first[name]) // STEPS for name in first}, run.plan


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    logging.getLogger("minnet").setLevel("WARNING")
    print("| Adam step | Graphs | Host calls | Kernels | Moved | Peak | Least, with spilling |")
    print("|---|---|---|---|---|---|---|")
    for name in args.cases or CASES:
        title, *case = CASES[name]
        counts, plan = one_step(*case)
        cells = [title, *(f"{counts[kind]:,}" for kind in ("graphs", "calls", "launches"))]
        sizes = map(format_size, (counts["kernel_bytes"], plan.peak, plan.minimum))
        print("|", " | ".join([*cells, *sizes]), "|", flush=True)


if __name__ == "__main__":
    main()
