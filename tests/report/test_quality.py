"""How good a model is, in the summary and the record, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from support import extra

import minnet
from minnet.model.model import Model
from minnet.report.quality import data_quality, run_quality
from minnet.report.samples import sample_predictions

RANDOM = np.random.default_rng(0)
NET = minnet.feedforward(2)


def test_the_fairest_data_is_scored_and_named(table):
    x, y = table
    parts = {"test": (x[:7], y[:7]), "validation": (x[7:18], y[7:18])}
    for best, (inputs, labels) in {**parts, "training": table}.items():
        run = minnet.train(NET, table, epochs=1, **parts)
        accuracy, quality = (run.model.predict(inputs) == labels).mean(), run_quality(run)
        assert quality.headline == f"Accuracy {accuracy:.1%} on the {best} data"
        lead, _, first, *_ = str(run).splitlines()
        assert lead.startswith(f"Scores on the {best} data, {len(labels)} samples")
        assert best == "training" or first.split() == [best, f"{accuracy:.1%}"]
        for text in (lead, quality.note):
            assert ("No data was held out" in text) == (best == "training")
        assert f"of the {best} data" in sample_predictions(run, rows=True).note
        parts.pop(best, None)


def test_a_table_in_date_order_is_said_to_be_scored_on_its_latest_rows(table):
    run = minnet.train(NET, table, folds=3, split="latest", optimizer="adam", epochs=1)
    assert run_quality(run).headline.endswith(" on the latest rows")


def test_the_summary_names_the_classes_that_are_never_predicted(masks):
    assert [line.split() for line in str(masks[0]).splitlines()[2:4]] == [
        ["validation", f"{35 / 48:.1%}", f"{35 / 48 / 3:.3f}"],
        ["Never", "predicted:", "2", "of", "3", "classes", "(3,", "9)."],
    ]


def test_a_class_that_is_seldom_right_is_flagged(masks):
    run, x, y = masks
    iou = np.array([0.01, 0.9, 0.1])
    scores = run.model.evaluate((x, y)) | {"iou": iou, "precision": iou, "recall": iou}
    quality = data_quality(run.model, (x, y), scores, {})
    assert [one.weak for one in quality.classes] == [True, False, False]
    assert quality.warning == "Seldom right, with an IoU under 0.1: 3."


def test_a_resumed_run_still_names_them(masks, tmp_path):
    run, x, y = masks
    options = {"validation": (x, y), "epochs": 3, "optimizer": run.optimizer}
    for _ in range(2):
        again = minnet.train(run.model.net, (x, y), checkpoint=tmp_path, **options)
        assert "Never predicted: 2 of 3 classes (3, 9)." in str(again)
    assert not again.usage


def test_a_heading_with_a_line_break_keeps_to_its_row(table):
    frame = extra("pandas").DataFrame(table[0][:, :2], columns=["Heating\nload", "\x1b[2J"])
    rows = str(minnet.train(NET, (table[0], frame), epochs=1)).splitlines()[2:4]
    assert [row.split()[1:-3] for row in rows] == [["Heating", "load"], ["?[2J"]]


def test_each_target_is_scored_in_its_own_units_and_its_points_are_bounded(values):
    metrics, (run, (x, y)) = extra("sklearn.metrics"), values
    guesses, targets = run.model.predict(x), run_quality(run).targets
    assert len(targets) == 2
    for target, true, guess in zip(targets, y.T, guesses.T, strict=True):
        assert target.rmse == pytest.approx(metrics.root_mean_squared_error(true, guess), rel=1e-4)
        assert target.r2 == pytest.approx(metrics.r2_score(true, guess), abs=1e-4)
        rows = np.abs(np.subtract.outer(target.true, true)).argmin(axis=1)
        np.testing.assert_allclose(target.predicted, guess[rows], rtol=1e-4)
        assert len(target.true) == 500 < len(x)
    first = sample_predictions(run, rows=True).rows[0]
    shown = [float(one.true.replace(",", "")) for one in (first, *first.others)]
    np.testing.assert_allclose(shown, y[0], rtol=1e-3)


def test_of_hundreds_of_classes_the_worst_and_the_most_confused_are_shown():
    y = np.r_[np.arange(300), [299] * 9]
    x = np.r_[RANDOM.normal(size=(299, 2)), np.zeros((10, 2))]
    run = minnet.train(NET, (x, y), epochs=0, task="classification")
    quality, guesses = run_quality(run), run.model.predict(x)
    assert len(quality.classes) == 200
    assert all(int(one.name) not in guesses and one.never_predicted for one in quality.classes)
    *names, others = quality.confusion.names
    assert others == "286 others" and "299" in names
    merged = ([str(n) if str(n) in names else others for n in labels] for labels in (y, guesses))
    matrix = extra("sklearn.metrics").confusion_matrix(*merged, labels=[*names, others])
    assert quality.confusion.counts == matrix.tolist()


def test_yes_no_labels_are_scored_one_by_one(table):
    x = table[0]
    y = (x > [0, 0.5, -0.5]).astype(float)
    run = minnet.train(NET, (x, y), loss="binary", epochs=2)
    quality, guesses = run_quality(run), run.model.predict(x)
    recall = extra("sklearn.metrics").recall_score(y, guesses, average=None)
    assert [one.recall for one in quality.classes] == pytest.approx(recall)
    assert (quality.noun, quality.confusion) == ("label", None)
    first = sample_predictions(run, rows=True).rows[0]
    assert first.true == ", ".join(map(str, np.flatnonzero(y[0])))
    assert first.right == (guesses[0] == y[0]).all()


def test_images_of_values_give_points_and_pictures():
    x = RANDOM.random((3, 20, 20, 1))
    net = minnet.Sequential(minnet.layers.Conv2d())
    run = minnet.train(net, (x, 5 + x), epochs=1)
    (target,) = run_quality(run).targets
    assert 400 < len(target.true) <= 500 and min(target.true) >= 5
    assert all(picture.true_mask for picture in sample_predictions(run).pictures[:3])


def test_scoring_keeps_to_the_runs_budget_and_reads_only_some_training_data(table, monkeypatch):
    least = minnet.plan(NET, table, batch_size=2).minimum
    run, seen = minnet.train(NET, table, batch_size=2, epochs=1, budget=least), []
    evaluate = Model.evaluate

    def watched(model, data, **resources):
        seen.append((len(data), model.plan(data, evaluate=True, **resources).peak <= least))
        return evaluate(model, data, **resources)

    monkeypatch.setattr(Model, "evaluate", watched)
    monkeypatch.setattr("minnet.report.quality.MOST_VALUES", 30)
    assert str(run) and not seen
    assert "of 10 of them" in run_quality(run).note and seen == [(10, True)]


def test_a_diverged_model_is_not_given_an_earlier_epochs_scores(run):
    assert "Scores on" not in str(replace(run, stop_reason="diverged in epoch 6", best_epoch=None))
