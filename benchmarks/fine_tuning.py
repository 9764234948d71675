"""The resident memory of fine-tuning all of distilgpt2 with AdamW, at 1,024 tokens and batch 4.

    python benchmarks/fine_tuning.py                  minnet in 640 MiB, and PyTorch both ways
    python benchmarks/fine_tuning.py minnet --steps 1

Each side runs in a fresh process, and its memory is the growth of the peak once its libraries are
loaded. It needs the `oracles` extra, 336 MiB of download, 2 GiB of disk and 7 GiB of memory.
PyTorch starts from random weights, which take the same memory and time. It makes its optimizer's
state at the end of the first step, so only a second shows its true peak.
"""

import argparse
import resource
import subprocess
import sys
import time
from importlib import import_module

import numpy as np
import psutil

import minnet

VOCABULARY, LENGTH, BATCH, MIB = 50_257, 1024, 4, 2**20
SIDES = {
    "minnet": "minnet, spilling",
    "torch": "PyTorch",
    "checkpointing": "PyTorch, checkpointing each block",
}


def with_minnet(data, args):
    model = minnet.build(minnet.transformer("distilgpt2"), data, weights="hf:distilbert/distilgpt2")
    recipe = {"optimizer": minnet.AdamW(5e-5), "batch_size": BATCH, "epochs": 1}
    resources = {"budget": args.budget, "spill": True, "threads": args.threads, "progress": False}
    run = minnet.train(model, data, **recipe, **resources)
    original = run.plan.buffer("weights").size
    note = (
        f"{run.memory.peak / MIB:.0f} MiB of arena; {original / MIB:.0f} MiB for the caller's model"
    )
    return run.usage[0].seconds, note


def with_torch(data, args):
    import torch
    from gpt import GPT

    torch.set_num_threads(args.threads)
    net = GPT(VOCABULARY, LENGTH, 768, 6, 12, checkpointing=args.side == "checkpointing")
    optimizer, began = torch.optim.AdamW(net.parameters(), 5e-5, fused=True), time.perf_counter()
    for x, y in zip(*(torch.tensor(a).split(BATCH) for a in (data.x, data.y)), strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(x), y.flatten()).backward()
        optimizer.step()
    return time.perf_counter() - began, ""


def measure(args):
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, args.steps * BATCH * LENGTH + 1)
    data, own = minnet.sequences(tokens, LENGTH, VOCABULARY), args.side == "minnet"
    for library in ("minnet.api", "huggingface_hub.file_download") if own else ("torch._dynamo",):
        import_module(library)
    before = psutil.Process().memory_info().rss
    seconds, note = (with_minnet if own else with_torch)(data, args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    growth = peak * (1 if sys.platform == "darwin" else 1024) - before
    print(
        f"| {SIDES[args.side]} | {growth / MIB:,.0f} MiB | {seconds / args.steps:.1f} s | {note} |"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("side", nargs="?", choices=SIDES)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--budget", default="640MiB", help="minnet's")
    args = parser.parse_args()
    if args.side:
        measure(args)
        return
    print("| | resident memory | a step | of which |\n|---|---|---|---|", flush=True)
    for side in SIDES:
        subprocess.run([sys.executable, __file__, side, *sys.argv[1:]], check=True)


if __name__ == "__main__":
    main()
