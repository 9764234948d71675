"""`minnet devices` and `minnet selftest`: what this machine has, and whether it works."""

import json
from typing import Annotated

from minnet.advice import for_the_shell
from minnet.cli.flags import Overwrite, option
from minnet.cli.outputs import check_outputs, out_file
from minnet.cli.terminal import Result, Terminal, as_json
from minnet.memory import format_size
from minnet.model.files import replacing

SELFTEST_FILE = "minnet-selftest.json"
OUT = f"A .json file, or a folder. Default: {SELFTEST_FILE}."


def devices(
    terminal: Terminal,
    simulated: Annotated[
        bool, option("--simulated", None, "Also list the simulated GPUs.")
    ] = False,
) -> Result:
    """List the CPU and each GPU, with their memory and limits."""
    from minnet.backend.cuda.hardware import why_no_gpu
    from minnet.backend.devices import list_devices

    found, reason = list_devices(simulated), why_no_gpu()
    rows = [
        [
            device.backend,
            device.name,
            format_size(device.total),
            format_size(device.free),
            "-" if device.utilisation is None else f"{device.utilisation:.0%}",
            "-" if device.power is None else f"{device.power:.0f} W",
        ]
        for device in found
    ]
    terminal.table(["--backend", "device", "total", "free", "busy", "power"], rows, left=2)
    terminal.say()
    for device in found:
        limits = ", ".join(f"{name} {value:,}" for name, value in device.limits.items())
        terminal.say(f"Limits of {device.backend}: {limits or 'none'}.")
    if reason:
        reason = for_the_shell(reason)
        terminal.say(f"No GPU: {reason}")
    return {"devices": found, "no_gpu": reason}


def selftest(
    terminal: Terminal,
    backend: Annotated[
        str, option("--backend", "NAME", "numpy (default), cupy, sim, ...")
    ] = "numpy",
    out: Annotated[str | None, option("--out -o", "FILE", OUT)] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Check a backend's values, repeatability and memory, and write the findings as JSON."""
    from minnet import testing

    path = out_file(out, SELFTEST_FILE)
    check_outputs([path], [], overwrite, renewable=lambda path: path.name == SELFTEST_FILE)
    findings = testing.selftest(backend)
    checks = findings["checks"]
    rows = [
        [c["name"], "passed" if c["passed"] else "FAILED", c["detail"], f"{c['seconds']:.1f}"]
        for c in checks
    ]
    terminal.table(["check", "result", "detail", "seconds"], rows, left=3)
    with replacing(path) as file:
        file.write(json.dumps(json.loads(as_json(findings)), indent=2).encode())
    passed = sum(check["passed"] for check in checks)
    terminal.say(f"\n{passed} of {len(checks)} checks passed on {backend}. Wrote {path}")
    if findings["not_checked"]:
        terminal.say(findings["not_checked"])
    return {**findings, "ok": findings["passed"], "out": path}
