"""`minnet report`."""

import shutil
from pathlib import Path

import pytest

import minnet


@pytest.fixture
def runs(cli):
    rows = (f"{n % 7}.{n},0.7351,{'ab'[n % 2]}\n" for n in range(40))
    Path("people.csv").write_text("age,dose,group\n" + "".join(rows))
    for name, more in {"slow": "--lr 0.001", "fast": "--lr 0.25 --report-rows"}.items():
        cli(f"train people.csv --epochs 2 --out {name} {more}")


def text(path):
    return Path(path).read_text(encoding="utf-8")


def test_report_of_a_plan(cli):
    assert cli("report --shape 8x8 --net cnn:4 --budget 8MiB --json").json["report"] == "plan.html"
    data = minnet.synthetic(1000, (8, 8), 10)
    minnet.plan(minnet.cnn(4), data, validation=0.15, budget="8MiB").report("python.html")
    assert Path("plan.html").read_bytes() == Path("python.html").read_bytes()


def test_runs_are_reported_alone_and_side_by_side(cli, runs):
    for name in ("run.json", "report.html"):
        assert "0.7351" in text(f"fast/{name}") and "0.7351" not in text(f"slow/{name}")
    assert cli("report slow fast/model.safetensors --json").json["report"] == "comparison.html"
    assert "lr</th><td>0.001</td><td>0.25</td>" in text("comparison.html")
    assert "0.7351" not in text("comparison.html")
    assert "people.csv is not one" in cli("report slow people.csv", status=2).err
    assert "2 to 8" in cli("report slow slow", status=2).err

    assert cli("report slow/model.safetensors --json").json["report"] == "slow/report.html"
    shutil.copy("slow/model.safetensors", "model.safetensors")
    advice = cli("report model.safetensors", status=2).err
    assert "minnet report DATA --start model.safetensors" in advice
    cli("report people.csv --start model.safetensors")

    Path("mine.html").write_text("<title>minnet: my notes</title>")
    assert "--overwrite" in cli("report slow --out mine.html", status=2).err
    assert "my notes" in text("mine.html")
    cli("report slow --out mine.html --overwrite")
    assert text("mine.html") == text("slow/report.html")
