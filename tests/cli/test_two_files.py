"""Inputs and targets in two files."""

import shlex
from pathlib import Path


def test_train_validate_and_evaluate_with_the_targets_kept_apart(cli):
    for name, rows in (("train", 12), ("check", 4)):
        Path(f"{name}.csv").write_text("a,b\n" + "".join(f"{i % 2},{i}.5\n" for i in range(rows)))
        Path(f"{name} y.csv").write_text("kind\n" + "no\nyes\n" * (rows // 2))
    refused = cli("train train.csv --target 'train y.csv'", status=2).err
    cure = "--labels " + shlex.quote("train y.csv")
    assert cure in " ".join(refused.split())
    held_out = "--validation check.csv --validation-labels 'check y.csv'"
    cli(f"train train.csv {cure} {held_out} --epochs 30 --out run")
    assert cli("evaluate run check.csv --labels 'check y.csv' --json").json["accuracy"] == 1
    lines = cli("predict run check.csv").out.split()[-4:]
    assert [line.split(",")[1] for line in lines] == ["no", "yes", "no", "yes"]
