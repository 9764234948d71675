"""Checks a GPU, times it beside PyTorch, and writes the figures as JSON. It needs no data files.

    python benchmarks/gpu.py                            the self-test and every case, on card 0
    python benchmarks/gpu.py cnn --backend cupy:1       one case, on another card
    python benchmarks/gpu.py cnn --backend sim          a trial of this script, with no GPU

It needs a CUDA build of PyTorch. Each side runs in a fresh process, once in true float32 and once
with TF32. PyTorch has cuDNN's autotuner on, and is timed in both memory formats and with its fused
Adam; the quickest counts.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import speed_cases
from speed_cases import BASIC, VGG, Case

import minnet
from minnet.memory import format_size
from minnet.testing import selftest

UNET, DENSE = minnet.unet(), minnet.feedforward((256, 128))
CASES = {
    "vgg16": Case("VGG16 SegNet, 16 x 256x256", VGG, "train", (16, 256, 256, 3), 16, 10),
    "basic": Case("SegNet-Basic, 16 x 256x256", BASIC, "train", (16, 256, 256, 3), 16, 10),
    "unet": Case("U-Net, 16 x 256x256", UNET, "train", (16, 256, 256, 3), 16, 10),
    "resnet18": Case("ResNet-18, 64 x 224x224", minnet.resnet18(), "train", (64, 224, 224, 3), 64),
    "predict": Case("VGG16 SegNet, predicting 360x480", VGG, "predict", (1, 360, 480, 3), 1, 10),
    "cnn": Case("cnn((32, 64)), 128 x 28x28", minnet.cnn((32, 64)), "train", (128, 28, 28, 1), 128),
    "dense": Case("feedforward((256, 128)), 128 x 28x28", DENSE, "train", (128, 28, 28, 1), 128),
}
PRECISIONS = ("full", "tf32")
STEPS = 16  # in an epoch
SIDES = ("minnet", "torch", "torch-last", "torch-fused")


def steps_in(case):
    return STEPS if case.work == "train" else 1


def data_of(case):
    """Several batches, since minnet waits for the card at the end of each epoch."""
    x, y = case.data(None)
    x, y = (np.concatenate([part] * steps_in(case)) for part in (x, y))
    return x, y if case.net in (VGG, BASIC, UNET) else y[:, 0, 0]


def time_minnet(case, backend, precision):
    x, y = data_of(case)
    seconds = speed_cases.with_minnet(case, x, y, 1, backend, precision=precision)
    if case.work == "predict":
        return seconds, minnet.build(case.net, (x, y), backend=backend).plan(x).peak
    return seconds, minnet.plan(case.net, (x, y), batch_size=case.batch, backend=backend).peak


def time_torch(case, backend, precision, side):
    import torch

    on_card = backend.startswith("cupy")
    if on_card:
        torch.cuda.set_device(int(backend.partition(":")[2] or 0))
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    work = case, *data_of(case), torch.get_num_threads(), backend, side
    seconds = speed_cases.with_torch(*work)
    if not on_card:
        return seconds, None
    torch.cuda.reset_peak_memory_stats()  # the autotuner's trials take more than a step does
    speed_cases.with_torch(*work)
    return seconds, torch.cuda.max_memory_allocated()


def measure_here(name, side, backend):
    if side == "self-test":
        return selftest(backend)
    case = CASES[name]
    side, precision = side.split()
    work = case, backend, precision
    timing = time_minnet(*work) if side == "minnet" else time_torch(*work, side)
    (first, *epochs), peak = timing
    seconds = [epoch / steps_in(case) for epoch in epochs]
    return {"seconds": statistics.median(seconds), "first": first, "all": seconds, "peak": peak}


def measure(name, side, backend):
    """A failure, such as a card too small for PyTorch, is a figure too."""
    command = [sys.executable, __file__, name, "--side", side, "--backend", backend]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"error": (done.stderr.splitlines() or [f"exit status {done.returncode}"])[-1]}
    return json.loads(done.stdout.splitlines()[-1])


def cells(results, own=None):
    """The time and peak of the quickest; beside minnet's `own`, also minnet's relative speed."""
    timed = [result for result in results if "error" not in result]
    if not timed:
        return "failed: " + results[0]["error"]
    best = min(timed, key=lambda result: result["seconds"])
    text = f"{best['seconds'] * 1000:.1f} ms"
    text += f", {format_size(best['peak'])}" if best["peak"] else ""
    if own and "seconds" in own:
        text += f"; minnet's speed is {best['seconds'] / own['seconds']:.2f}x"
    return text


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(CASES))
    parser.add_argument("--backend", default="cupy")
    parser.add_argument("--out", type=Path, default="minnet-gpu.json")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")
    logging.getLogger("minnet").setLevel("WARNING")
    names = args.cases or list(CASES)
    if args.side:
        print(json.dumps(measure_here(names[0], args.side, args.backend)))
        return 0
    if find_spec("torch") is None:
        parser.error("PyTorch is not installed")

    check = measure(names[0], "self-test", args.backend)
    if "error" in check:
        sys.exit(check["error"])
    figures = {"selftest": check, "torch": version("torch"), "cases": {}}
    failed = [one for one in check["checks"] if not one["passed"]]
    print(f"{check['backend']} on {check['device']}: {len(failed)} of the self-test's checks fail")
    for one in failed:
        print(f"  {one['name']}: {one['detail']}")
    print("\n| Step | Precision | minnet | PyTorch |\n|---|---|---|---|")
    for name, precision in product(names, PRECISIONS):
        found = {side: measure(name, f"{side} {precision}", args.backend) for side in SIDES}
        figures["cases"].setdefault(name, {})[precision] = found
        args.out.write_text(json.dumps(figures, indent=2))  # as it goes, in case it is cut short
        own, *peers = found.values()
        row = CASES[name].title, precision, cells([own]), cells(peers, own)
        print("|", " | ".join(row), "|", flush=True)
        failed += [own] * ("error" in own)
    print(f"\nWrote {args.out}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
