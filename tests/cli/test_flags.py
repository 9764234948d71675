"""Flags mirror the options, and messages name the flags."""

import ast
import inspect
import re
import shlex
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest

import minnet
from minnet.advice import advice, for_the_shell
from minnet.cli.app import make_command
from minnet.cli.values import items, parse_net
from minnet.options import RECIPE, RESOURCES


def flags_of(command):
    parameters = make_command().commands[command].params
    return {name for p in parameters for name in (*p.opts, *p.secondary_opts) if name[0] == "-"}


def python_options():
    names = {*RECIPE, *RESOURCES} - {"callbacks"}
    for reader in (minnet.read_table, minnet.read_images, minnet.read_segmentation):
        names |= set(list(inspect.signature(reader).parameters)[1:])
    return names | {f.name for kind in (minnet.SCG, minnet.SGD, minnet.Adam) for f in fields(kind)}


def test_every_option_has_a_flag():
    flags = flags_of("train")
    assert {"--" + name.replace("_", "-") for name in python_options()} <= flags
    for_files = {"--out", "-o", "--checkpoint", "--no-save", "--report-rows", "--overwrite"}
    assert flags - flags_of("plan") == for_files


def source_nodes():
    for path in Path(minnet.__file__).parent.rglob("*.py"):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_bytes())))


def calls(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def test_all_advice_in_the_source_names_a_real_flag():
    flags = {flag for command in make_command().commands for flag in flags_of(command)}
    named = set()
    for _, node in source_nodes():
        if calls(node, "advice") and isinstance(node.args[0], ast.Constant):
            literals = [one.value for one in node.args if isinstance(one, ast.Constant)]
            said = for_the_shell(advice(*literals))
            named.add(said.split()[0])
        elif calls(node, "refusal", "advising"):
            named |= {for_the_shell(advice(one.arg)) for one in node.keywords if one.arg}
    assert {"--budget", "--drop", "--spill", "--out"} <= named <= flags


def test_no_message_spells_an_option_by_hand_or_flattens_its_advice():
    by_hand = re.compile(rf"(?<![^\s])({'|'.join(python_options())})=")
    nodes = list(source_nodes())
    docstrings = {node.value for _, node in nodes if isinstance(node, ast.Expr)}
    phrases = {part for _, node in nodes if calls(node, "phrase") for part in ast.walk(node)}
    found = []
    for file, node in nodes:
        if isinstance(node, ast.Constant) and node not in docstrings and node not in phrases:
            found += [(file, node.lineno)] * bool(by_hand.search(str(node.value)))
        elif isinstance(node, ast.FormattedValue):
            found += [(file, node.lineno)] * calls(node.value, "advice", "phrase")
    assert found == []


@pytest.mark.parametrize(
    ("option", "value", "shell"),
    [
        ("batch_size", 9, "--batch-size 9"),
        ("reference", False, "--no-reference"),
        ("spill", ..., "--spill-folder"),
        ("ignore", False, "--ignore none"),
        ("header", True, "--header yes"),
        ("missing", ["inf", "-inf"], "--missing inf --missing -inf"),
        ("missing", "$(a b)", "--missing '$(a b)'"),
        ("missing", "1,5", "--missing '\"1,5\"'"),
        ("decimal", ",", "--decimal ,"),
    ],
)
def test_advice_is_spelled_as_flags(option, value, shell):
    assert for_the_shell(advice(option, value)) == shell


def test_a_path_that_looks_like_advice_is_left_alone(cli):
    Path("my run (seed=1)").mkdir()
    refusal = cli("plan --net feedforward:2", "my run (seed=1)/b.csv", status=2)
    assert "my run (seed=1)" in refusal.err


def test_nets():
    assert parse_net("feedforward:10", None, False) == minnet.feedforward(10)
    assert parse_net("feedforward:256,128", "relu", False) == minnet.feedforward((256, 128), "relu")
    assert parse_net("cnn:32,64", None, True) == minnet.cnn((32, 64), batch_norm=True)
    assert parse_net("segnet:basic", None, False) == minnet.segnet("basic")
    assert parse_net("SegNet:VGG16", None, False) == minnet.segnet("vgg16")
    assert parse_net("segnet:16,32", None, False) == minnet.segnet((16, 32))


def test_lists_repeat_split_and_quote():
    assert items(["a, b", '"c,d",e', "-200"]) == ["a", "b", "c,d", "e", "-200"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan t.csv --net lstm:3", "feedforward:10"),
        ("plan t.csv --net feedforward:0", "feedforward:10"),
        ("plan t.csv --epochs many", "--epochs"),
        ("plan t.csv --bugdet 1MiB", "--budget"),
        ("plan t.csv --budget lots", "lots"),
        ("plan t.csv --target nope", "for --target"),
        ("plan t.csv --size 8x8", "--size cannot be used"),
        ("plan t.csv --samples 9", "--samples cannot be used"),
        ("plan t.csv --optimizer scg --lr 0.1", "SCG takes --goal"),
        ("plan t.csv --optimizer scg --batch-size 4", "--optimizer adam"),
        ("plan t.csv --validation 15", "fraction"),
        ("plan t.csv --validation nan", "fraction"),
        ("plan absent.csv", "absent.csv"),
        ("plan", "--shape"),
        ("train t.csv --out t.csv", "is a file"),
        ("report t.csv --out t.csv", ".html"),
        ("predict t.csv t.csv", "t.csv"),
        ("fit", "fit"),
    ],
)
def test_bad_usage_is_status_2_with_its_cause(cli, table, line, cause):
    outcome = cli(f"{line} --json", status=2)
    assert outcome.json["ok"] is False
    assert cause in outcome.json["error"]["message"]
    assert cause in outcome.err
    assert [path.name for path in table.parent.iterdir()] == ["t.csv"]


def test_help_and_version(cli):
    assert "selftest" in cli("").out
    assert "budget" in cli("train --help").out
    assert cli("--version --json").json["version"] == minnet.__version__


def test_data_one_does_not_have_is_planned_as_real_data_is(cli):
    fixed = {"budget": "64MiB", "threads": 2, "validation": 0.15}
    flags = "--budget 64MiB --threads 2 --json"
    images = minnet.synthetic(26_000, (24, 32, 3), 11, masks=True)
    real = minnet.plan(minnet.segnet((4,)), images, **fixed)
    shown = cli(f"plan --shape 24x32x3 --samples 26000 --classes 11 --net segnet:4 {flags}").json
    assert shown["buffers"] == real.to_dict()["buffers"]
    x = np.random.default_rng(0).random((200, 50), np.float32)
    real = minnet.plan(minnet.feedforward(10), (x, np.arange(200) % 4), **fixed)
    table = "plan --shape 50 --samples 200 --classes 4 --validation 0.15 --net feedforward:10"
    assert cli(f"{table} {flags}").json["peak"] == real.peak


def test_the_plan_says_how_to_ask_for_a_size_as_arithmetic(cli):
    line = "plan --shape 8x8 --net cnn:4"
    advice = re.search(r"--explain (.*) gives", cli(line).out)[1]
    assert shlex.split(advice)[0] in cli(f"{line} --explain {advice}").out
    cli(f"{line} --explain nothing", status=2)


def test_a_refusal_is_status_3_and_its_remedies_work_as_typed(cli):
    line = "plan --shape 32x32x3 --samples 100 --net segnet:8 --batch-size 64"
    least = cli(f"{line} --json").json["minimum"]
    error = cli(f"{line} --budget {least - 1} --json", status=3).json["error"]
    assert (error["needed"], error["budget"]) == (least, least - 1)
    remedies = re.findall(r"--[a-z-]+(?: \w+(?:\.\w+)?)?", error["message"].split("fits:")[1])
    assert len(remedies) >= 2
    for remedy in remedies:
        cli(f"{line} --budget {least - 1} {remedy}")
