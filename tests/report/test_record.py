"""What goes into a report, and what a saved record must pass."""

import base64
import dataclasses
import io
import json
import tracemalloc
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from PIL import Image

import minnet
from minnet.data.images.colors import class_colors
from minnet.errors import DataError, StorageError, UsageError
from minnet.memory import format_size, parse_size
from minnet.report import compare_runs, is_report, report_from_record, save_record, write_report
from minnet.report.collect import record_of
from minnet.report.samples import distinct_colors, sample_predictions
from minnet.report.stops import round_budgets, slider_stops


def pixels(png):
    return np.array(Image.open(io.BytesIO(base64.b64decode(png))))


def test_each_stop_of_the_slider_is_what_that_budget_gives(plan):
    stops = slider_stops(plan)
    assert plan in stops and stops[0].peak < plan.minimum and stops[0].spill_bytes
    assert any(plan.minimum <= stop.budget < 1.01 * plan.minimum for stop in stops)
    assert len({format_size(stop.budget) for stop in stops}) == len(stops)
    assert all(parse_size(format_size(s.budget)) == s.budget for s in stops if s is not plan)
    assert stops[-1].peak == next(plan.alternatives()).peak
    data = minnet.synthetic(40, (96, 96, 3), 3, masks=True)
    options = {"batch_size": 32, "threads": 1, "backend": "numpy", "validation": 0.2}
    for stop in stops[::3]:
        spill = stop.peak < plan.minimum
        fresh = minnet.plan(minnet.segnet((16,)), data, budget=stop.budget, spill=spill, **options)
        assert fresh.buffers == stop.buffers


@pytest.mark.parametrize(
    ("above", "enough", "most", "wanted"),
    [
        (863, 1085, 16, [896, 1024, 1280]),
        (300, 1500, 5, [384, 512, 768, 1024, 1536]),
        (20, 1000, 3, [32, 64, 128, 256, 512, 1024]),
        (64, 64, 16, []),
    ],
)
def test_budgets_are_as_round_as_their_number_allows(above, enough, most, wanted):
    assert [one >> 20 for one in round_budgets(above << 20, enough << 20, most)] == wanted


def test_every_power_of_two_is_a_stop_however_few_there_may_be(plan, monkeypatch):
    monkeypatch.setattr("minnet.report.stops.MOST_STOPS", 0)
    monkeypatch.setattr("minnet.report.stops.MOST_SPILLING_STOPS", 0)
    budgets = [stop.budget for stop in slider_stops(plan)]
    powers = {2**n for n in range(40) if budgets[0] < 2**n <= budgets[-1]}
    assert len(powers) > 1 and powers <= set(budgets)


def test_a_very_long_plan_gets_only_the_ends_of_the_slider(plan, monkeypatch):
    monkeypatch.setattr("minnet.report.stops.MOST_STEPS", len(plan.steps) - 1)
    lean, own, fast = slider_stops(plan)
    assert own is plan and plan.minimum <= lean.peak < 1.01 * plan.minimum
    assert fast.peak == next(plan.alternatives()).peak


def test_a_saved_record_gives_the_same_page(run, tmp_path):
    direct = run.report(tmp_path / "new" / "direct.html")
    later = report_from_record(save_record(run, tmp_path / "run.json"), tmp_path / "later.html")
    assert later.read_bytes() == direct.read_bytes()


@pytest.mark.parametrize(
    ("place", "value"),
    [
        (["format"], "minnet report 99"),
        (["chosen"], 500),
        (["minimum"], "12"),
        (["plans"], []),
        (["plans", 0, "peak"], 64),
        (["plans", 0, "buffers", 0, "tensor"], 10**6),
        (["plans", 0, "buffers", 0, "end"], 10**12),
        (["plans", 0, "extra_work"], float("nan")),
        (["tensors", 0, "kind"], "constructor"),
        (["run", "history", "loss"], [1.0]),
        (["run", "best_epoch"], 99),
        (["run", "quality", "confusion", "counts"], [[1]]),
        (["run", "quality", "classes", 0, "iou"], "1;color:red"),
        (["run", "samples", "pictures"], [{"image": '" onerror="alert(1)'}]),
        (["run", "samples", "classes"], [{"name": "a", "color": "url(a.png)"}]),
    ],
)
def test_a_damaged_record_is_refused(run, tmp_path, place, value):
    part = record = dataclasses.asdict(record_of(run))
    for key in place[:-1]:
        part = part[key]
    part[place[-1]] = value
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(DataError, match=r"run\.json is not a record"):
        report_from_record(tmp_path / "run.json", tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("contents", [None, b"", b"[]", b"\xff\xfe", b"[" * 100_000], ids=range(5))
def test_a_file_that_is_no_record_is_refused(tmp_path, contents):
    if contents is not None:
        (tmp_path / "run.json").write_bytes(contents)
    with pytest.raises(DataError, match=r"run\.json"):
        report_from_record(tmp_path / "run.json", tmp_path / "report.html")


def test_a_bad_destination_is_named_and_nothing_is_left(run, tmp_path):
    (tmp_path / "folder.html").mkdir()
    with pytest.raises(StorageError, match=r"folder\.html"):
        run.report(tmp_path / "folder.html")
    with pytest.raises(UsageError, match=r"must end in \.html"):
        run.report(tmp_path / "data.csv")
    with pytest.raises(UsageError, match="must be a path"):
        run.report(None)
    with pytest.raises(UsageError, match="not of a Model"):
        write_report(run.model, tmp_path / "model.html")
    assert [path.name for path in tmp_path.iterdir()] == ["folder.html"]


def test_readings_are_averaged_over_time(run):
    idle = replace(run.usage[0], seconds=3.0, cpu=1.0, resident=2**20, device={"utilisation": 0.2})
    busy = replace(idle, seconds=1.0, cpu=2.2, resident=2**30, device={"utilisation": 1.0})
    assert record_of(replace(run, usage=[idle, busy])).run.readings == {
        "cores busy": "1.3",
        "GPU busy": "40%",
        "process memory": "1.00 GiB",
    }


def test_a_tables_inputs_are_kept_out_unless_asked_for(table, tmp_path):
    x, y = table
    run = minnet.train(minnet.feedforward(2), (np.c_[x, np.full(len(x), 0.7351)], y), epochs=1)
    record, page = tmp_path / "run.json", tmp_path / "run.html"
    for rows in (False, True):
        for file in (save_record(run, record, rows=rows), run.report(page, rows=rows)):
            assert ("0.7351" in file.read_text(encoding="utf-8")) == rows
        assert ("hold <a" in page.read_text(encoding="utf-8")) == rows
    assert "0.7351" not in report_from_record(record, page).read_text(encoding="utf-8")


def test_a_record_says_what_was_run():
    def recipe(data_seed=0, lr=0.01, **options):
        data = minnet.synthetic(8, (4, 4, 1), 2, seed=data_seed)
        plan = minnet.plan(minnet.cnn(2), data, optimizer=minnet.Adam(lr), **options)
        return record_of(plan).recipe

    usual = recipe()
    changes = {"lr": 0.5, "schedule": "cosine", "seed": 7}
    for name, value in changes.items():
        assert recipe(**{name: value}).items() - usual.items() == {(name, str(value))}
    assert recipe(augment=minnet.Augment(flip=True))["augment"].startswith("flip True")
    assert recipe(class_weights=[1, 0.25])["class_weights"] == "1, 0.25"
    assert dict(recipe(data_seed=1).items() - usual.items()).keys() == {"data fingerprint"}
    assert recipe(budget="3MiB") == usual


def test_the_call_in_a_record_repeats_the_run(table):
    net, rate = minnet.feedforward(3), minnet.SGD(0.3, momentum=0.5)
    run = minnet.train(net, table, optimizer=rate, epochs=2, seed=5, validation=0.2, batch_size=7)
    again = eval(record_of(run).run.repeat, {"minnet": minnet, "net": net, "data": table})
    assert again.model.host_vector().tobytes() == run.model.host_vector().tobytes()


def test_only_two_to_eight_runs_are_compared(run, tmp_path):
    for runs, why in [
        ([run, run], "by name"),
        ({"one": run}, "2 to 8"),
        (dict.fromkeys("abcdefghi", run), "2 to 8"),
        ({"one": run, "two": run.plan}, "two is a plan"),
    ]:
        with pytest.raises(UsageError, match=why):
            compare_runs(runs, tmp_path / "both.html")
    assert is_report(compare_runs({"one": run, "two": run}, tmp_path / "both.html"))


@pytest.mark.parametrize("count", [3, 11, 21])
def test_no_two_classes_look_alike(count):
    usual = np.array(class_colors(range(count)))
    colors = distinct_colors(usual)
    assert min(np.abs(one - other).max() for one, other in combinations(colors, 2)) > 60
    assert (colors == usual).all() == (count == 3)


def test_rows_come_from_the_validation_data(table):
    x, y = table
    run = minnet.train(minnet.feedforward(4), (x[8:], y[8:]), epochs=3, validation=(x[:8], y[:8]))
    samples = sample_predictions(run, rows=True)
    assert "validation" in samples.note
    for row, inputs, true, predicted in zip(
        samples.rows, x, y, run.model.predict(x[:8]), strict=False
    ):
        assert np.allclose([float(text) for text in row.inputs], inputs, rtol=1e-3)
        assert (row.true, row.predicted.split()[0], row.right) == (
            true,
            predicted,
            true == predicted,
        )
    assert len(samples.rows) == 8


def test_regression_rows_are_in_the_users_units(table):
    x = table[0][:8]
    run = minnet.train(minnet.feedforward(4), (x, 500 + 10 * x[:, 0]), epochs=3)
    samples = sample_predictions(run, rows=True)
    assert "training data" in samples.note
    assert np.allclose([float(row.true) for row in samples.rows], 500 + 10 * x[:, 0], atol=0.06)
    assert np.allclose([float(r.predicted) for r in samples.rows], run.model.predict(x), atol=0.06)


def test_masks_are_predicted_within_the_smallest_budget():
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (4, 12, 10, 3), np.uint8)
    y = random.choice([-1, 3, 7], (4, 12, 10))
    net = minnet.segnet((4,))
    run = minnet.train(net, (x, y), epochs=1, budget=minnet.plan(net, (x, y)).minimum)
    samples, predicted = sample_predictions(run), run.model.predict(x)
    three = class_colors([3, 7])[0]
    assert len(samples.pictures) == 4, samples.note
    for picture, image, true, guess in zip(samples.pictures, x, y, predicted, strict=True):
        assert (pixels(picture.image) == image).all()
        assert ((pixels(picture.true_mask) == three).all(axis=-1) == (true == 3)).all()
        assert ((pixels(picture.predicted_mask) == three).all(axis=-1) == (guess == 3)).all()
        assert ((pixels(picture.errors)[..., 0] < 50) == ((true != guess) & (true != -1))).all()
        assert picture.predicted.startswith(f"{(true == guess)[true != -1].mean():.1%}")


def test_large_images_are_thinned_a_band_at_a_time(monkeypatch):
    monkeypatch.setattr("minnet.report.samples.LONGEST_SIDE", 100)
    monkeypatch.setattr("minnet.data.windows.Size.blocks.__defaults__", (2**12,))
    x = np.random.default_rng(0).integers(0, 256, (1, 700, 350, 1), np.uint8)
    y, net = x[..., 0] // 128, minnet.Sequential(minnet.layers.Conv2d(None, 1))
    run = minnet.train(net, (x, y), epochs=0, band_rows=16, budget="2MiB", backend="numpy")
    sample_predictions(run)  # so that its imports are not counted
    tracemalloc.start()
    try:
        (picture,) = sample_predictions(run).pictures
        highest = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert highest < 4 * y.size
    wrong = (run.model.predict(x) != y)[0, ::7, ::7]
    assert (pixels(picture.image) == x[0, ::7, ::7, 0]).all()
    assert ((pixels(picture.errors)[..., 0] < 50) == wrong).all() and 0 < wrong.mean() < 1
    assert picture.predicted == f"about {1 - wrong.mean():.1%} of pixels right"


def test_a_report_is_written_after_the_photos_have_gone(tmp_path):
    photos = [tmp_path / "photos" / name / f"{n}.png" for name in ("cat", "dog") for n in (0, 1)]
    for shade, path in enumerate(photos):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 60 * shade).save(path)
    run = minnet.train(minnet.cnn((2,)), minnet.read_images(tmp_path / "photos"), epochs=1)
    assert [p.true for p in sample_predictions(run).pictures] == ["cat", "cat", "dog", "dog"]
    for path in photos:
        path.unlink()
    page = run.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "No samples could be predicted" in page and "<img" not in page
