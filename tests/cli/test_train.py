"""`train`, its folder, `report`, and the commands that need no files."""

import csv
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import shared

import minnet
from minnet.cli import training

ADAM = "train t.csv --drop value --lr 0.05 --batch-size 16"


def assert_same_weights(one, other):
    assert one.state_dict().keys() == other.state_dict().keys()
    for name, value in one.state_dict().items():
        np.testing.assert_array_equal(value, other.state_dict()[name])


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_flags_give_the_librarys_result_and_the_folder_holds_the_run(cli, table):
    shown = cli(
        "train t.csv --target kind --drop value --net feedforward:5,3 --activation relu --lr 0.1 "
        "--momentum 0.5 --epochs 3 --batch-size 8 --scale none --class-weights 1,2 --seed 4 "
        "--no-shuffle --dtype float64 --budget 1MiB --out run --json"
    ).json
    run = minnet.train(
        minnet.feedforward((5, 3), "relu"),
        minnet.read_table(table, "kind", "value"),
        optimizer=minnet.SGD(lr=0.1, momentum=0.5),
        **{"epochs": 3, "batch_size": 8, "scale": None, "class_weights": [1, 2], "seed": 4},
        **{"shuffle": False, "dtype": "float64", "validation": 0.15},
    )
    assert_same_weights(minnet.load("run/model.safetensors"), run.model)
    assert shown["history"] == run.history
    assert shown["memory"]["peak"] == shown["plan"]["peak"] <= 2**20
    assert all(Path(file).stat().st_size for file in shown["files"].values())
    rows = list(csv.DictReader(Path("run/history.csv").read_text().splitlines()))
    assert [float(row["val_loss"]) for row in rows] == run.history["val_loss"]

    cli("report run --out again.html")
    assert Path("again.html").read_bytes() == Path("run/report.html").read_bytes()
    assert "--budget" in cli("report run --budget 1MiB", status=2).err


def test_the_same_command_resumes_and_another_run_is_never_overwritten(cli, table):
    cli(f"{ADAM} --epochs 2 --out parts")
    assert cli(f"{ADAM} --epochs 4 --out parts --json").json["epochs_run"] == 2
    data = minnet.read_table(table, drop="value")
    options = {"optimizer": minnet.Adam(0.05), "batch_size": 16, "validation": 0.15}
    whole = minnet.train(minnet.feedforward(10), data, epochs=4, **options)
    assert_same_weights(minnet.load("parts"), whole.model)

    before = contents("parts")
    assert cli(f"{ADAM} --epochs 4 --out parts --json").json["epochs_run"] == 0
    assert "seed" in cli(f"{ADAM} --epochs 4 --seed 1 --out parts", status=2).err
    assert contents("parts") == before

    Path("theirs").mkdir()
    whole.model.save("theirs/model.safetensors")
    before = contents("theirs")
    assert "--overwrite" in cli(f"{ADAM} --out theirs", status=2).err
    assert contents("theirs") == before


def test_without_out_the_work_is_kept_and_ctrl_c_says_how_to_resume(cli, table, monkeypatch):
    def interrupt(self, epoch):
        if epoch.number == 2:
            signal.raise_signal(signal.SIGINT)

    cli(f"{ADAM} --epochs 1 --no-save")
    cli(f"{ADAM} --budget 100", status=3)
    assert not Path("runs").exists()
    Path("runs/t-1").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(training.EpochLog, "__call__", interrupt)
        stopped = cli(f"{ADAM} --epochs 5 --json", status=130)
    assert "--out" in stopped.json["error"]["message"]
    assert "t-2" in stopped.json["error"]["message"]
    resumed = cli(f"{ADAM} --epochs 5 --out runs/t-2 --json").json
    assert resumed["epochs"] == 5 > resumed["epochs_run"]


def test_validation_from_other_data_is_read_as_the_training_data_is(cli, table, scenes):
    rows = [line.split(",") for line in table.read_text().splitlines()]
    Path("v.csv").write_text("\n".join(",".join(row[::-1]) for row in rows))
    scores = cli("train t.csv --drop value --validation v.csv --epochs 3 --no-save --json").json
    assert scores["history"]["val_loss"] == pytest.approx(scores["history"]["loss"], rel=1e-4)
    assert "val_loss" not in cli(f"{ADAM} --validation 0 --no-save --json").json["history"]

    line = "train photos --masks masks --ignore 11 --net segnet:4 --epochs 1 --no-save"
    assert "--validation-masks" in cli(f"{line} --validation photos", status=2).err
    shown = cli(f"{line} --validation photos --validation-masks masks --json").json
    assert shown["classes"] == [3, 7]
    assert shown["warnings"] == []  # 11 is void there too


def test_start_trains_a_saved_model_on(cli, table):
    data = minnet.read_table(table, drop="value")
    first = minnet.train(minnet.feedforward(3), data, epochs=5)
    first.model.save("first.safetensors")
    line = "train t.csv --start first.safetensors --epochs 1 --validation 0 --no-save --json"
    assert cli(line).json["history"]["loss"][0] <= first.history["loss"][-1]
    assert "--weights" in cli(f"{line} --dtype float64", status=2).err
    cli("train t.csv --drop value --net feedforward:3 --weights first.safetensors --dtype float64")


def test_weights_from_a_file_keep_the_scaling_of_the_training_part(cli, table):
    data = minnet.read_table(table, drop="value")
    theirs = minnet.build(minnet.feedforward(10), data, seed=5)
    save_file(theirs.state_dict(), "theirs.safetensors")
    cli("train t.csv --drop value --weights theirs.safetensors --scale standard --epochs 0 -o run")
    assert_same_weights(minnet.load("run"), theirs)
    rest = np.stack([x for x, _ in minnet.split(data, 0.15)[0]])
    assert minnet.load("run").scaling["input_shift"] == pytest.approx(rest.mean(0), rel=1e-4)


def test_the_plan_is_for_the_scaling_that_the_weights_bring(cli, scenes):
    data = minnet.read_segmentation("photos", "masks", ignore=11)
    minnet.build(minnet.unet((2,)), data, scale="standard").save("theirs/")
    flags = "photos --masks masks --ignore 11 --net unet:2 --epochs 1 --json"
    peak = cli(f"train {flags} --weights theirs --no-save").json["memory"]["peak"]
    assert cli(f"plan {flags} --weights theirs").json["peak"] == peak
    assert cli(f"plan {flags}").json["peak"] < peak


def test_a_diverged_run_is_still_strict_json(cli, table):
    line = "train t.csv --target value --drop kind --optimizer sgd --lr 1e9 --no-save --json"
    shown = cli(line, status=2).json
    assert "diverged" in shown["stop_reason"]
    assert "--lr" in shown["warnings"][0]


@pytest.mark.parametrize(("rate", "epochs"), [(1e30, False), (1e9, False), (30, True)])
def test_a_diverged_run_fails_and_the_retry_that_it_advises_works(cli, table, rate, epochs):
    line = "train t.csv --target value --drop kind --optimizer sgd --batch-size 8 --json"
    shown = cli(f"{line} --lr {rate} --out r", status=2).json
    assert bool(shown["epochs"]) == bool(shown["files"]) == epochs
    assert all(Path(file).exists() for file in shown["files"].values())
    assert "lower --lr" in shown["error"]["message"]
    assert ("another --out" in shown["error"]["message"]) == epochs
    cli(f"{line} --lr 0.01 --epochs 1 --out {'other' if epochs else 'r'}")


def test_the_flags_of_a_segmentation_recipe(cli, scenes):
    recipe = "--loss cross_entropy+dice --optimizer adamw --schedule cosine --monitor val_mean_iou"
    shown = cli(f"train photos --masks masks --ignore 11 --net unet:2,2 --epochs 2 {recipe} -o r")
    assert "val_mean_iou" in shown.err.partition("Epoch 1:")[2].splitlines()[0]
    assert minnet.load("r").loss.name == "cross_entropy+dice"
    assert "mean Dice" in cli("evaluate r photos --masks masks").out


def test_demo(cli):
    shown = cli("demo --json").json
    for name in ("segnet", "scg"):
        assert shown[name]["memory"]["peak"] == shown[name]["plan"]["peak"]
        assert shown[name]["scores"]["val_accuracy"] > 0.8
    assert "<html" in Path(shown["report"]).read_text(encoding="utf-8")


def test_devices(cli):
    cpu = cli("devices --json").json["devices"][0]
    assert cpu["backend"] == "numpy"
    assert 0 < cpu["free"] <= cpu["total"]
    assert "sim:gt650m" in cli("devices --simulated").out


@pytest.mark.parametrize("passed", [True, False])
def test_selftest_writes_its_findings_and_fails_with_them(cli, monkeypatch, passed):
    check = {"name": "values", "passed": passed, "detail": "off by 1", "seconds": 0.1}
    findings = {"passed": passed, "checks": [check], "not_checked": "No CUDA was run."}
    monkeypatch.setattr("minnet.testing.selftest", lambda backend: findings | {"on": backend})
    shown = cli("selftest --backend sim", status=0 if passed else 1)
    assert ("FAILED" in shown.out) != passed
    assert "No CUDA was run." in shown.out
    assert json.loads(Path("minnet-selftest.json").read_text()) == findings | {"on": "sim"}


def test_as_a_process_on_real_data(tmp_path):
    command = [sys.executable, "-m", "minnet", "train", shared("tables/TOX-171.mat")]
    command += [
        "--net",
        "feedforward:10",
        "--budget",
        "4MiB",
        "--epochs",
        "10",
        "--no-save",
        "--json",
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    shown = json.loads(done.stdout)
    assert shown["memory"]["peak"] <= 4 * 2**20
    assert shown["scores"]["val_accuracy"] > 0.6
    assert "171" in done.stderr


def start(line, folder):
    command = [sys.executable, "-m", "minnet", *line.split()]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder, text=True, **pipes)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_saves_the_run_and_still_gives_json(table):
    with start(f"{ADAM} --epochs 1000000 --out run --json", table.parent) as process:
        try:
            assert any(line.startswith("Epoch 1") for line in process.stderr)
            process.terminate()
            out, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == json.loads(out)["error"]["status"] == 143
    assert "Traceback" not in errors
    assert minnet.load(table.parent / "run").classes == ["down", "up"]


def test_a_reader_that_leaves_is_no_fault(tmp_path):
    with start("plan --shape 8x8 --json", tmp_path) as process:
        process.stdout.close()
        assert process.stderr.read() == ""
    assert process.returncode == 0


def test_only_overwrite_replaces_other_files_or_another_run_and_never_an_input(cli, table):
    line = "train t.csv --optimizer adam --epochs 1 --out r"
    cli(line)
    Path("r/history.csv").write_bytes(table.read_bytes())
    assert "--overwrite" in cli(line, status=2).err
    assert "an input" in cli("train r/history.csv --out r --overwrite", status=2).err
    assert Path("r/history.csv").read_bytes() == table.read_bytes()
    assert cli(f"{line} --overwrite --json").json["epochs_run"] == 0
    assert "--overwrite" in cli(f"{line} --seed 1", status=2).err
    assert cli(f"{line} --seed 1 --overwrite --json").json["epochs_run"] == 1


def test_overwrite_replaces_a_run_on_another_kind_of_data(cli, table, scenes):
    on_table = "train t.csv --target value --optimizer adam --epochs 1 --out r"
    on_masks = "train photos --masks masks --net segnet:2 --epochs 1 --out r"
    cli(on_table)
    before = contents("r")
    assert "--overwrite" in cli(on_masks, status=2).err
    assert "absent" in cli(f"{on_table} --drop absent --overwrite", status=2).err
    assert contents("r") == before
    for line, masks in [(on_masks, True), (on_table, False)]:
        cli(f"{line} --overwrite")
        assert minnet.load("r").schema.masks == masks


@pytest.mark.parametrize(
    "line",
    [
        "t.csv --epochs 2 --optimizer scg --patience 0 --scale none --seed 4",
        "t.csv --epochs 2 --lr 0.02 --clip 1 --class-weights balanced --test 0.1",
        "t.csv --target value --drop kind --optimizer lm --epochs 2",
        "--shape 6x6 --samples 12 --net segnet:2 --epochs 1 --augment flip,shift,crop:4x4",
        "photos --masks masks --ignore 11 --epochs 1 --augment flip",
    ],
)
def test_the_recorded_command_repeats_the_run(cli, table, scenes, line):
    cli(f"train {line} --out first")
    command = re.search(r'"minnet (train [^"]*)"', Path("first/run.json").read_text())[1]
    assert "--dtype float32" in command
    cli(f"{command} --out second")
    first, second = (Path(name, "model.safetensors").read_bytes() for name in ("first", "second"))
    assert first == second


def test_a_resumed_run_records_the_command_of_the_whole(cli, table):
    for epochs in (1, 2):
        cli(f"{ADAM} --epochs {epochs} --out first")
    command = re.search(r'"minnet (train [^"]*)"', Path("first/run.json").read_text())[1]
    cli(f"{command} --out second")
    assert_same_weights(minnet.load("first"), minnet.load("second"))
