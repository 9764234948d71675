"""What a budget costs in time, and whether the system agrees with the plan. Prints Markdown.

    python benchmarks/memory.py                       everything
    python benchmarks/memory.py --table basic         one net's rows of the SegNet table
    python benchmarks/memory.py --files --big-batch   streaming files; a step at batch 1024
    python benchmarks/memory.py --small               a check of this script, in seconds

Each run has a fresh process. The exit status is 1 if one grew by more than its plan allows, or gave
other bits than with no budget. Needs Linux or macOS.
"""

import argparse
import hashlib
import io
import json
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import minnet
from minnet.backend import get_backend, system
from minnet.memory import SpillFile

MIB = 2**20
ROWS = ("no budget", "recompute", "spill", "spill optimizer")
BUDGETS = {"vgg16": (None, 1536, 768, 272), "basic": (None, 896, 256)}  # MiB, for each row


@dataclass
class Result:
    peak: int
    outside: int
    growth: int  # of resident memory, from just before `train` to its highest
    resident: int  # at its highest
    seconds: float  # of the quickest epoch
    spill_seconds: float  # of those
    threads: int
    extra_work: float
    traffic: int
    weights: str  # a digest

    @property
    def honest(self) -> bool:
        return self.growth <= self.peak + self.outside

    def memory(self) -> list[str]:
        return [mib(self.peak), mib(self.growth), mib(self.peak + self.outside)]


MEMORY_COLUMNS = ["planned peak", "resident growth", "allowed"]


# In the fresh process


def problem(kind: str, samples: int, side: int, folder: str = "") -> tuple[minnet.Sequential, Any]:
    if kind == "files":
        data = minnet.read_segmentation(Path(folder, "images"), Path(folder, "masks"))
        return minnet.segnet((8, 16)), data
    if kind == "cnn":
        return minnet.cnn((16, 32, 64)), minnet.synthetic(samples, (side, side, 3), 10)
    return minnet.segnet(kind), minnet.synthetic(samples, (side, side, 3), 11, masks=True)


def measure(what: dict[str, Any], options: dict[str, Any]) -> Result:
    net, data = problem(**what)
    before = system.resident_bytes()
    run = minnet.train(net, data, progress=False, **options)
    highest = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    highest *= 1 if sys.platform == "darwin" else 1024
    plan, quickest = run.plan, min(run.usage, key=lambda usage: usage.seconds)
    return Result(
        peak=run.memory.peak,
        outside=sum(plan.outside.values()),
        growth=highest - before,
        resident=highest,
        seconds=quickest.seconds,
        spill_seconds=quickest.times.spill,
        threads=plan.threads,
        extra_work=plan.extra_work,
        traffic=plan.spill_traffic,
        weights=hashlib.sha256(run.model.host_vector()).hexdigest(),
    )


def in_fresh_process(what: dict[str, Any], **options: Any) -> Result:
    command = [sys.executable, __file__, "--measure", json.dumps([what, options])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The run of {what} with {options} failed:\n{done.stderr}")
    return Result(**json.loads(done.stdout))


# The three parts. Each prints its table, and says whether the runs kept the promises.


def segnet_table(settings: argparse.Namespace) -> bool:
    side, kept = 32 if settings.small else 256, True
    print(f"\nAn Adam step at batch 16 on {side}x{side} images; the quickest of {settings.steps}.")
    if any(name.startswith("spill") for name in settings.rows):
        print(disk_speed(settings.spill_folder, (16 if settings.small else 1024) * MIB))
    columns = ["more arithmetic", "spill traffic, waited for", "step", "time", "same bits"]
    header("net", "budget", *MEMORY_COLUMNS, *columns)
    for kind in settings.table or BUDGETS:
        what, first = {"kind": kind, "samples": 16, "side": side}, None
        for name, budget in zip(ROWS, BUDGETS[kind], strict=False):
            if name not in settings.rows:
                continue
            options = {"batch_size": 16, "epochs": settings.steps, "threads": settings.threads}
            options["spill"] = name.startswith("spill") and (settings.spill_folder or True)
            if budget:
                options["budget"] = small_budget(what, options) if settings.small else budget * MIB
            result = in_fresh_process(what, **options)
            first = first if budget else result
            same = result.weights == first.weights if first else None
            kept &= result.honest and same is not False
            row(
                f'`segnet("{kind}")`',
                f"{mib(options['budget'])}, {name}" if budget else "none",
                *result.memory(),
                f"{result.extra_work:.0%}",
                f"{mib(result.traffic)}, {result.spill_seconds:.1f} s" if result.traffic else "",
                f"{result.seconds:.1f} s",
                f"{result.seconds / first.seconds:.2f}x" if first else "",
                {True: "yes", False: "NO", None: ""}[same],
            )
    return kept


def small_budget(what: dict[str, Any], options: dict[str, Any]) -> int:
    return minnet.plan(*problem(**what), **options).minimum


def disk_speed(folder: str | None, nbytes: int) -> str:
    """Of a spill file that is filled and then read, with nothing else to do."""
    piece, speeds = get_backend().allocate(8 * MIB).view(0, (8 * MIB,), np.uint8), []
    piece[:] = np.random.default_rng(0).integers(256, size=len(piece), dtype=np.uint8)
    with SpillFile(nbytes, folder) as file:
        for move in (file.write, file.read):
            began = time.perf_counter()
            for offset in range(0, nbytes, len(piece)):
                move(offset, piece)
            speeds.append(nbytes / 1e6 / (time.perf_counter() - began))
    return "The disk writes {:.0f} MB/s and reads {:.0f}.".format(*speeds)


def streaming_files(settings: argparse.Namespace) -> bool:
    print("\nOne epoch of `segnet((8, 16))` on 32x32 PNG files and their masks.")
    header("images", *MEMORY_COLUMNS, "whole process", "epoch")
    results = []
    for count in (26, 260) if settings.small else (2_600, 26_000):
        with tempfile.TemporaryDirectory() as folder:
            write_files(Path(folder), count, side=32)
            what = {"kind": "files", "samples": count, "side": 32, "folder": folder}
            result = in_fresh_process(what, batch_size=16, epochs=1, threads=settings.threads)
        results.append(result)
        row(f"{count:,}", *result.memory(), mib(result.resident), f"{result.seconds:.1f} s")
    gap = results[1].resident - results[0].resident
    print(f"\nThe processes differ by {mib(gap)}.")
    return all(result.honest for result in results)


def write_files(folder: Path, count: int, side: int) -> None:
    """Every file is its own, though their contents repeat."""
    samples = minnet.synthetic(min(count, 200), (side, side, 3), 11, masks=True)
    for part, name in enumerate(("images", "masks")):
        (folder / name).mkdir()
        for first in range(len(samples)):
            encoded = io.BytesIO()
            Image.fromarray(samples[first][part].astype(np.uint8)).save(encoded, "PNG")
            for number in range(first, count, len(samples)):
                (folder / name / f"{number:06}.png").write_bytes(encoded.getvalue())


def big_batch(settings: argparse.Namespace) -> bool:
    side, options = 32 if settings.small else 512, {"budget": "256MiB", "threads": settings.threads}
    print(f'\n`cnn((16, 32, 64))` on {side}x{side} images under `budget="256MiB"`.')
    began = time.perf_counter()
    whole = minnet.plan(*problem("cnn", 10**6, side), batch_size=1024, **options)
    planning = time.perf_counter() - began
    half = minnet.plan(*problem("cnn", 10**6, side), batch_size=512, **options)
    what = {"kind": "cnn", "samples": 1024, "side": side}
    result = in_fresh_process(what, batch_size=1024, epochs=1, **options)
    columns = ["planning for a million images", "peak at batch 512", "at 1024"]
    header(*columns, *MEMORY_COLUMNS[1:], "step at 1024")
    times = f"{planning:.2f} s", f"{result.seconds:.1f} s"
    row(times[0], mib(half.peak), *result.memory(), times[1])
    return result.honest and result.peak == whole.peak


def mib(nbytes: int) -> str:
    return f"{nbytes / MIB:.{1 if nbytes < 100 * MIB else 0}f} MiB"


def header(*names: str) -> None:
    print()
    row(*names)
    print("|---" * len(names) + "|")


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--table", nargs="*", choices=list(BUDGETS), help="the SegNet table, or these nets' part")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, help="only these rows of the table")
    add("--files", action="store_true", help="26,000 image files against 2,600")
    add("--big-batch", action="store_true", help="a step of a cnn at batch 1024")
    add("--small", action="store_true", help="tiny sizes, each in its least budget")
    add("--steps", type=int, default=2, help="steps for each row of the table (default: 2)")
    add("--threads", type=int, default=2, help="default: 2")
    add("--spill-folder", help="default: a temporary folder on a disk")
    add("--measure", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.measure:
        print(json.dumps(asdict(measure(*json.loads(settings.measure)))))
        return 0
    wanted = {
        segnet_table: settings.table is not None,
        streaming_files: settings.files,
        big_batch: settings.big_batch,
    }
    parts = [part for part, chosen in wanted.items() if chosen] or list(wanted)
    print(f"NumPy {np.__version__}, {settings.threads} threads, {system.usable_cores()} cores.")
    kept = [part(settings) for part in parts]
    return int(not all(kept))


if __name__ == "__main__":
    sys.exit(main())
