"""Segmentation recipes on CamVid, run by the `minnet` commands: their scores and their time.

    python benchmarks/camvid.py FOLDER [--recipes unet resnet] [--seeds 0 1] [--out RUNS]

FOLDER holds train, trainannot, val and valannot, with 11 as void. With --out the runs are kept
there, and an interrupted one resumes. Any other flag goes to `minnet train`, as in --epochs 1.
The recipes resnet and best download their encoder's weights, and need the `hub` extra.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from minnet.backend.blas import blas_kernel

MODERN = "--loss cross_entropy+dice --optimizer adamw --schedule cosine --monitor last"
PRETRAINED = "--net unet:resnet18 --weights hf:timm/resnet18.a1_in1k --size 180x240 --budget 512MiB"
PLAIN = "--class-weights none --augment flip"
RECIPES = {
    "default": "",
    "segnet": "--net segnet:basic --size 90x120",
    "unet": f"--net unet:16,32,64,128 --size 90x120 {MODERN} {PLAIN} --lr 3e-3 --epochs 20",
    "resnet": f"{PRETRAINED} {MODERN} {PLAIN} --lr 2e-3 --epochs 10",
    "best": f"{PRETRAINED} {MODERN} --lr 1e-3 --epochs 20 --class-weights median "
    "--augment flip,shift,brightness,contrast",
}


def minnet(*words):
    """Run one command, with its progress on standard error, and return its figures."""
    words = [str(word) for word in words]
    print("minnet", shlex.join(words), file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "minnet", *words, "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def train_and_score(folder, flags, out, threads):
    train = [folder / "train", "--masks", folder / "trainannot", "--ignore", 11]
    held_out = ["--validation", folder / "val", "--validation-masks", folder / "valannot"]
    if "--net" not in flags:  # the bare command, which holds out a share of its own
        held_out = []
    run = minnet("train", *train, *held_out, *flags, "--out", out, "--threads", threads)
    val = [folder / "val", "--masks", folder / "valannot"]
    return run, minnet("evaluate", out, *val, "--threads", threads)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--recipes", nargs="+", choices=RECIPES, default=["default", "unet", "resnet", "best"]
    )
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path)
    args, others = parser.parse_known_args()

    print(f"BLAS: {blas_kernel()}. Threads: {args.threads}.\n")
    print("| recipe | seed | accuracy | mean IoU | epoch, with validation | peak |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.recipes:
            for seed in args.seeds:
                flags = [*RECIPES[name].split(), "--seed", seed, *others]
                out = Path(args.out or scratch, f"{name}-{seed}")
                run, scores = train_and_score(args.folder, flags, out, args.threads)
                epoch = f"{run['seconds'] / run['epochs_run']:.1f} s" if run["epochs_run"] else "-"
                print(
                    f"| {name} | {seed} | {scores['accuracy']:.3f} | {scores['mean_iou']:.3f} "
                    f"| {epoch} | {run['memory']['peak'] / 2**20:.0f} MiB |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
