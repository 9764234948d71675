"""No split may flatter a score."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import minnet
from minnet.data import as_dataset, split
from minnet.data.arrays import ArrayDataset, input_rows, target_rows
from minnet.data.related import merged
from minnet.data.splitting import folds
from minnet.errors import DataError, UsageError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(120, 5))
LABELS = np.arange(120) // 40


class Known(ArrayDataset):
    """As from a reader that knows the samples' groups or dates."""

    def __init__(self, y, groups=None, times=None):
        super().__init__(input_rows(X), target_rows(y))
        self.groups, self.time_order = lambda: groups, lambda: times


def apart(keys, *parts):
    sides = [set(keys[getattr(part, "indices", part)].tolist()) for part in parts]
    return all(sides) and len(set.union(*sides)) == sum(map(len, sides))


@pytest.mark.parametrize(
    "x",
    [X, X[:, :1], np.where(X > 1, np.nan, X), RANDOM.integers(0, 2, (120, 70, 9), np.uint8)],
    ids=["table", "one column", "gaps", "images"],
)
def test_repeated_samples_stay_on_one_side(x):
    original = RANDOM.permutation(np.arange(120).repeat(4))
    data = as_dataset((x[original], LABELS[original]))
    rest, part = split(data, 0.2)
    assert apart(original, rest, part) and np.bincount(part.labels()).tolist() == [32] * 3
    assert apart(original, *folds(data, 5))


def test_the_repeated_rows_of_an_object_stay_on_one_side():
    original = np.arange(120).repeat(3)
    assert apart(original, *split(list(zip(X[original], LABELS[original], strict=True)), 0.2))


def test_random_labels_on_repeated_rows_score_as_chance():
    x, y = RANDOM.normal(size=(100, 20)).repeat(4, 0), RANDOM.integers(0, 2, 100).repeat(4)
    run = minnet.train(minnet.feedforward(32), (x, y), validation=0.3, patience=None, epochs=40)
    assert run.history["accuracy"][-1] > 0.95 and run.history["val_accuracy"][-1] < 0.75


@pytest.mark.parametrize("cases", [np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.eye(30)])
def test_rows_that_cannot_help_repeating_hide_no_case_from_training(cases):
    case = np.arange(600) % len(cases)
    rest, part = split((cases[case], case % 2), 0.2)
    assert len(part) == 120 and len(set(case[rest.indices])) == len(cases)


def test_keys_hold_through_later_splits():
    patients = np.array([f"p{number}" for number in RANDOM.integers(0, 30, 120)], object)
    rest, test = split((X, LABELS), 0.2, keep_together=patients)
    train, validation = split(rest, 0.2, seed=1)
    assert apart(patients, train, validation, test) and 12 <= len(test) <= 36
    assert apart(patients[rest.indices], *folds(rest, 4))
    with pytest.raises(DataError, match="one key for each of the 120"):
        split((X, LABELS), 0.2, keep_together="patient")


def test_groups_that_share_a_sample_are_one():
    first, second = RANDOM.integers(0, 150, (2, 120))
    linked = (first == first[:, None]) | (second == second[:, None])
    for _ in range(7):
        linked = linked @ linked
    groups = merged(first, second)
    assert np.array_equal(groups == groups[:, None], linked)


def test_each_class_gives_up_a_whole_stack():
    stacks = np.arange(120) // 20
    rest, part = split(Known(LABELS, stacks), 0.1)
    assert apart(stacks, rest, part) and np.bincount(part.labels()).tolist() == [20] * 3


def test_a_huge_group_is_trained_on():
    groups = np.maximum(np.arange(120), 90)
    for seed in range(20):
        assert split(Known(X[:, 0], groups), 0.2, seed)[1].indices.min() > 90


@pytest.mark.parametrize("stacks", [np.zeros(120, int), LABELS])
def test_too_few_groups_give_a_block_from_the_end_of_each_class(stacks, capsys):
    part = split(Known(LABELS, stacks), 0.1)[1]
    assert part.indices.tolist() == [index for index in range(120) if index % 40 >= 36]
    assert "block from the end" in capsys.readouterr().err
    assert folds(Known(LABELS, stacks), 4)[1].tolist() == [
        index for index in range(120) if index % 40 // 10 == 1
    ]


def test_folds_share_out_every_sample_and_class():
    parts = folds(as_dataset((X, LABELS)), 5)
    assert sorted(np.concatenate(parts)) == list(range(120))
    assert all(np.bincount(LABELS[part]).tolist() == [8] * 3 for part in parts)


def test_dated_rows_are_scored_on_the_latest_whole_days(capsys):
    newest_first = Known(X[:, 0], times=np.arange(120)[::-1] // 10)
    rest, test = split(newest_first, 0.15)
    assert test.indices.tolist() == list(range(20))
    assert "latest 20 of 120" in capsys.readouterr().err
    assert split(rest, 0.1)[1].indices.tolist() == list(range(20, 30))
    assert split(newest_first, 0.15, split="random")[1].indices.max() > 60
    assert split((X, LABELS), 0.1, split="latest")[1].indices.tolist() == list(range(108, 120))
    with pytest.raises(UsageError, match="latest"):
        split(newest_first, 0.1, split="last")


def test_the_latest_rows_part_no_group():
    patients = np.r_[np.arange(119) // 7, 0]
    rest, part = split(Known(X[:, 0], patients, np.arange(120)), 0.2)
    assert apart(patients, rest, part) and part.indices.tolist() == list(range(98, 119))


def test_groups_that_begin_together_are_drawn():
    shops, days = np.r_[np.arange(119) % 10, 10], np.arange(120) // 10
    rest, part = split(Known(X[:, 0], shops, days), 0.2)
    assert apart(shops, rest, part) and len(part) > 10


def test_training_on_a_dated_table_is_scored_on_its_latest_rows(tmp_path):
    days, y = np.datetime64("2020-01-01") + np.arange(120), X[:, 0] + np.arange(120) / 10
    rows = (f"{day},{x},{value}" for day, x, value in zip(days, X[:, 0], y, strict=True))
    (tmp_path / "t.csv").write_text("\n".join(["day,x,y", *rows]))
    data = minnet.read_table(tmp_path / "t.csv")
    run = minnet.train(minnet.feedforward(2), data, validation=0.25, epochs=2)
    errors = run.model.predict(data)[90:] - y[90:]
    assert run.scores["validation"]["mse"] == pytest.approx(np.mean(errors**2), rel=1e-4)


def test_rows_are_drawn_as_if_nothing_were_known_of_them():
    known = Known(LABELS, np.arange(120) // 4, np.arange(120))
    drawn = split(known, 0.2, 3, split="rows")[1]
    assert np.array_equal(drawn.indices, split((X, LABELS), 0.2, 3)[1].indices)


def test_the_memory_for_grouping_is_allowed_for():
    x = RANDOM.normal(size=(100_000, 2))
    x[1] = x[0]
    data, keys = as_dataset((x, np.arange(len(x)) % 3)), np.arange(len(x)) // 2
    tracemalloc.start()
    rest, _ = split(data, 0.1, keep_together=keys)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rest.outside()["making the split"] / 2 < peak < rest.outside()["making the split"]


@pytest.mark.filterwarnings("ignore:.*without a target")
@pytest.mark.parametrize("form", ["frame", "pair", "zoned", "months", "parquet"])
def test_dates_in_the_index_hold_out_the_latest_rows(form, tmp_path):
    index = pd.date_range("2020-01-01", periods=120, tz="UTC" if form == "zoned" else None)
    index = pd.period_range("2001-01", periods=120, freq="M") if form == "months" else index
    frame = pd.DataFrame({"x": X[:, 0], "y": np.r_[np.nan, X[1:, 0] + 0.5]}, index[::-1])
    if form == "parquet":
        frame.to_parquet(frame := tmp_path / "t.parquet")
    data = (frame[["x"]][1:], frame["y"][1:]) if form == "pair" else minnet.read_table(frame)
    assert split(data, 0.1)[1].indices.tolist() == list(range(12))
