import re
from pathlib import Path

import numpy as np
import pytest
from oracle import assert_same_bits

import minnet

VALUES = "train t.csv --target value --drop kind --epochs 3"


def test_xor_is_learnt_as_none_of_its_rows_is_set_aside(cli):
    Path("xor.csv").write_text("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
    shown = cli("train xor.csv --no-save --json")
    assert shown.json["scores"]["accuracy"] == 1
    assert "none is set aside" in shown.err


def test_a_run_ends_with_its_optimizer_its_errors_and_advice_that_works(cli, table):
    shown = cli(f"{VALUES} --test 0.2 --no-save").out
    assert shown.startswith("Scores on the test data") and "\nSCG stopped" in shown
    rows = [line.split()[:2] for line in shown.splitlines()]
    assert ["validation", "value"] in rows and ["test", "value"] in rows
    assert "--optimizer bayes" in shown

    found = cli(f"{VALUES} --optimizer bayes --tolerance 0 --out r --json").json
    assert (found["optimizer"], found["hints"], list(found["history"])) == (
        "Bayesian LM",
        [],
        ["loss"],
    )
    again = cli("evaluate r t.csv --json").json
    assert found["training"]["mae_each"] == pytest.approx(again["mae_each"], rel=1e-4)
    assert f"RMSE {again['rmse']:.4g}, MAE {again['mae']:.4g}" in cli("evaluate r t.csv").out
    assert "already finished" in cli(f"{VALUES} --bayes --tolerance 0 --out r").err


def test_given_weights_are_scaled_without_the_test_rows(cli, table):
    cli(f"{VALUES} --out r")
    options = "--test 0.2 --no-save --json"
    runs = (cli(f"{VALUES} {how} {options}").json for how in ("", "--weights r/model.safetensors"))
    assert [(run["plan"]["batch_size"], "test" in run) for run in runs] == [(41, True)] * 2


def test_a_stored_run_keeps_the_split_that_it_began_with(cli, table):
    table.write_text("\n".join(table.read_text().splitlines()[:21]))
    cli(f"{VALUES} --validation 0.15 --out r")
    resumed = cli(f"{VALUES} --epochs 5 --out r --json").json
    assert (resumed["epochs_run"], len(resumed["history"]["val_loss"])) == (2, 5)
    assert "patience was 50" in cli(f"{VALUES} --patience 6 --out r", status=2).err


def test_evaluate_draws_its_scores(cli, table):
    cli(f"{VALUES} --out r")
    assert cli("evaluate r t.csv --plot s.svg --json").json["plot"] == "s.svg"
    assert "predicted" in Path("s.svg").read_text(encoding="utf-8")
    assert ".png" in cli("evaluate r t.csv --plot t.csv", status=2).err


def test_a_run_that_began_with_classes_is_read_and_planned_with_them_again(cli):
    labels = [label for label in range(15) for _ in range(8 - abs(label - 7))]
    Path("t.csv").write_text("a,y\n" + "".join(f"{label / 7},{label}\n" for label in labels))
    cli("train t.csv --out r --epochs 1 --task classification")
    shown = cli("train t.csv --out r --epochs 2 --json")
    assert f"({shown.json['memory']['peak']:,} bytes)" in shown.err
    other = cli("train t.csv --out r --loss mae", status=2)
    assert "holds a different run: " in other.err and "loss was" in other.err


def test_a_table_is_tuned_on_folds_and_its_predictions_have_bounds(cli, table, monkeypatch):
    monkeypatch.setattr("minnet.training.search.PRIORS", (1,))
    monkeypatch.setattr("minnet.training.search.LONGER", (1,))
    monkeypatch.setattr("minnet.training.automatic.PATH_EPOCHS", 3)
    command = "train t.csv --target value --drop kind --out r"
    shown = cli(command)
    assert shown.out.startswith("Scores on the folds") and "A linear model gives" in shown.out
    assert "Tried 32 x 32 units" in shown.err and "Frozen" not in shown.err
    assert cli(f"{command} --json").json["epochs_run"] == 0

    model, found = minnet.load("r"), cli("predict r t.csv --level 0.8 --json").json
    assert found["columns"] == ["row", "value", "value low", "value high"]
    bounds = np.array(found["rows"])[:, 2:].T
    np.testing.assert_allclose(bounds, model.predict_interval("t.csv", 0.8), rtol=1e-6)
    assert cli("evaluate r t.csv --json").json["importance"] == model.importance("t.csv")

    again = re.search(r'"minnet (train [^"]*)"', Path("r/run.json").read_text())[1]
    assert "--net-shape any" in again and "feedforward" not in again  # the folds choose the net
    cli(f"{again} --out again")
    assert_same_bits(minnet.load("again"), model)


@pytest.mark.parametrize(
    ("flags", "folds", "shape"),
    [("", 5, "any"), ("--net feedforward:4", 5, "wider"), ("--validation 0", None, None)],
)
def test_what_is_named_is_not_tuned(cli, table, monkeypatch, flags, folds, shape):
    plans, plan = [], minnet.plan
    monkeypatch.setattr(minnet, "plan", lambda *a, **k: plans.append(plan(*a, **k)) or plans[-1])
    cli(f"plan t.csv {flags}")
    recipe = plans[0].request.recipe
    assert (recipe.folds, recipe.net_shape, recipe.validation) == (folds, shape, None)


def test_a_models_weights_bring_their_net(cli, table):
    cli(f"{VALUES} --net feedforward:3,2 --activation relu --out r")
    cli(f"{VALUES} --weights r --freeze 0 --out again")
    first, second = minnet.load("r"), minnet.load("again")
    assert second.net == first.net
    assert (second.state_dict()["0.weight"] == first.state_dict()["0.weight"]).all()
    command = re.search('minnet (train [^"]*)', Path("again/run.json").read_text())[1]
    cli(f"{command} --out repeated")
    assert_same_bits(minnet.load("repeated").state_dict(), second.state_dict())
    assert "without --net" in cli(f"{VALUES} --weights r --net feedforward:4", status=2).err


def test_importance_does_not_depend_on_the_units_of_several_targets():
    x = np.random.default_rng(0).normal(size=(60, 2))
    data = x, x * [1, 1000]
    model = minnet.train(minnet.feedforward(4), data, epochs=30).model
    first, second = model.importance(data).values()
    assert first == pytest.approx(second, rel=0.2)


def test_the_linear_models_score_is_not_said_to_be_of_the_test_rows(cli, table):
    line = f"{VALUES} --net feedforward:2 --folds 2 --optimizer bayes --no-save"
    assert "on the same rows" in cli(line).out
    assert "on the folds (not the test data)" in cli(f"{line} --test 0.2").out
