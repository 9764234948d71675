"""The page as a reader meets it, in headless Chromium."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import extra

import minnet
from minnet.memory import format_size, parse_size
from minnet.report import compare_runs, report_from_record
from minnet.report.collect import record_of
from minnet.report.record import to_json
from minnet.report.stops import slider_stops

HOSTILE = "</script><img src=x.png onerror=alert(1)>{{7*7}}<!--"


@pytest.fixture(scope="module")
def tab(browser):
    context = browser.new_context(
        viewport={"width": 1280, "height": 720}, offline=True, has_touch=True
    )
    yield context.new_page()
    context.close()


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a report. It may not fail, complain, raise a dialog or ask for any other file."""
    trouble, address = [], (tmp_path / "report.html").as_uri()
    listeners = {
        "pageerror": lambda error: trouble.append(error),
        "console": lambda message: trouble.append(message.text),
        "dialog": lambda dialog: (trouble.append(dialog.message), dialog.dismiss()),
        "request": lambda r: r.url.startswith((address, "data:")) or trouble.append(r.url),
    }

    def visit(subject, width=1280, **options):
        if isinstance(subject, dict):
            compare_runs(subject, tmp_path / "report.html")
        elif isinstance(subject, Path):
            report_from_record(subject, tmp_path / "report.html", **options)
        else:
            subject.report(tmp_path / "report.html", **options)
        tab.set_viewport_size({"width": width, "height": 720})
        tab.goto(address)
        tab.wait_for_selector(".more", state="attached", timeout=20_000)  # the last to be drawn
        assert tab.evaluate("document.documentElement.scrollWidth") == width
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield visit
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not trouble


def selected(page):
    return page.text_content("#inspector h3")


def test_the_map_and_the_peak_are_the_plans(visit, plan):
    page = visit(plan)
    assert page.locator("#map [data-name]").count() == len(plan.buffers)
    assert plan.steps[plan.peak_step].name in page.text_content("#peak-story")
    shown = page.locator("#by-kind [data-kind]").evaluate_all(
        "rows => rows.map(row => [row.dataset.kind, row.lastChild.textContent])"
    )
    assert dict(shown) == {kind: format_size(size) for kind, size in plan.by_kind.items() if size}
    ranked = page.locator("#ranking td").all_text_contents()[:12]
    assert ranked == [format_size(buffer.size) for buffer in plan.alive_at(plan.peak_step)[:12]]

    buffer = plan.buffer("0.conv2d.dout")
    page.locator('#map [data-name="0.conv2d.dout"]').hover()
    told = page.text_content("#inspector")
    shape = "x".join(map(str, buffer.shape))
    for fact in (buffer.name, shape, f"{buffer.size:,}", buffer.writer, buffer.last_reader):
        assert fact in told

    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 150)
    page.mouse.down()
    page.mouse.move(box["x"] + 400, box["y"] + 300)
    page.mouse.up()
    assert 0 < page.locator("#map [data-name]").count() < len(plan.buffers) / 2


def test_the_slider_moves_through_real_plans_by_keyboard(visit, plan):
    page, stops = visit(plan), slider_stops(plan)
    page.focus("#slider")
    page.keyboard.press("Home")
    assert ", spill=True" in page.text_content("#stop-summary")
    for stop in stops:
        summary = page.text_content("#stop-summary")
        assert f"peak {format_size(stop.peak)} · chunks of {stop.chunk_size} " in summary
        assert stop is plan or parse_size(re.search('budget="(.*)"', summary)[1]) == stop.budget
        python, shell = page.locator("#stop-summary code").all_text_contents()
        assert shell.split()[:2] == ["--budget", python.split('"')[1]]
        assert ("--spill" in shell) == (stop.budget < plan.minimum)
        costs = page.text_content("#stop-costs")
        assert ("No extra arithmetic" in costs) == (not stop.extra_work)
        assert (f"{format_size(stop.spill_traffic)} goes to" in costs) == bool(stop.spill_bytes)
        chips = page.locator("#fates .recomputed, #fates .spilled").all_text_contents()
        assert set(chips) == {n for n, c in stop.choices.items() if c in ("recompute", "spill")}
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert parse_size(page.text_content("#budget")) == parse_size(format_size(plan.budget))


def test_the_map_works_by_keyboard_and_without_colour(visit, plan):
    page = visit(plan)
    page.focus("#legend button:last-child")
    page.keyboard.press("Tab")
    page.keyboard.press("Home")
    for _ in range(4):
        page.keyboard.press("Shift+ArrowDown")
    assert selected(page) == "weights"
    page.keyboard.press("ArrowUp")
    assert selected(page) == "gradients"
    page.keyboard.press("ArrowRight")
    assert page.text_content("#step-title").startswith(f"Step 1: {plan.steps[1].name}")
    page.keyboard.press("p")
    assert selected(page) == plan.alive_at(plan.peak_step)[0].name
    page.keyboard.press("+")
    assert page.locator("#map [data-name]").count() < len(plan.buffers)
    page.keyboard.press("0")
    page.keyboard.press("Tab")
    page.keyboard.type(".Indices")
    assert selected(page) == "3.maxpool.indices"
    assert page.text_content("#found").startswith("1 of ")
    page.keyboard.type("?")
    assert page.text_content("#found").startswith("No buffer")

    page.press("#patterns", "Space")
    page.press('#legend [data-kind="indices"]', "Enter")
    bright = page.locator('#map [fill-opacity="1"][fill="url(#pattern-indices)"]').count()
    assert bright == page.locator('#map [fill-opacity="1"]').count()
    assert bright == sum(buffer.kind == "indices" for buffer in plan.buffers)


def test_zooming_by_button_leaves_the_keys_alive_and_the_addresses_apart(visit, plan):
    page = visit(plan)
    page.fill("#find", min(plan.buffers[5:], key=lambda b: (b.size, -b.offset)).name)
    boxes = page.locator("#map [data-name]")
    page.click("#zoom-in")
    near = boxes.count()
    for _ in range(12):
        page.keyboard.press("+")
    ticks = page.locator('#map text[text-anchor="end"]').all_text_contents()
    assert boxes.count() < near and len(set(ticks)) == len(ticks) > 3
    page.keyboard.press("0")
    page.click("#zoom-in")
    page.click("#zoom-out")
    assert boxes.count() > near


@pytest.mark.parametrize("width", [1280, 390])
def test_the_buttons_zoom_on_from_a_drag_and_lead_back_to_the_peak(visit, plan, width):
    page = visit(plan, width)
    page.locator("#map").scroll_into_view_if_needed()
    box = page.locator("#map").bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"] + 0.4 * box["height"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.42 * box["width"], box["y"] + 0.85 * box["height"])
    page.mouse.up()

    def shown():
        return set(page.locator("#map [data-name]").evaluate_all("a => a.map(b => b.dataset.name)"))

    dragged = shown()
    page.click("#zoom-in")
    near = shown()
    page.click("#zoom-out")
    assert set() < near < dragged and near < shown() < {buffer.name for buffer in plan.buffers}
    page.press("#live", "End")
    assert f"step {len(plan.steps) - 1}" in page.text_content("#ranking-title")
    page.click("#alive .to-peak")
    assert "the peak" in page.text_content("#ranking-title")
    assert selected(page) == plan.alive_at(plan.peak_step)[0].name


def test_the_caption_on_time_for_memory_tells_what_the_charts_show(visit, plan):
    page, (lean, *_, roomy) = visit(plan), slider_stops(plan)
    story = page.text_content("#price-story")
    assert f"falls from {format_size(roomy.peak)} to {format_size(lean.peak)}" in story
    assert f"arithmetic goes from {roomy.extra_work:.0%} to {lean.extra_work:.0%}" in story
    assert ("in a chunk" in story) == page.is_visible("#chunks")
    assert f"traffic goes from 0 B to {format_size(lean.spill_traffic)}" in story


@pytest.mark.parametrize("width", [1280, 390])
def test_no_table_is_cut_off_without_saying_so(visit, width):
    x, layers = np.eye(30), [minnet.layers.Tanh() for _ in range(20)]
    net = minnet.Sequential(minnet.layers.Dense(2), *layers, minnet.layers.Dense())
    page = visit(minnet.train(net, (x, np.arange(30)), epochs=0, task="classification"), width)
    assert page.locator("#layers .scroll").evaluate("box => box.scrollHeight <= box.clientHeight")
    hint, expect = page.locator("#quality .more").first, extra("playwright.sync_api").expect
    expect(hint).to_contain_text("↓")
    page.locator("#quality .scroll").first.evaluate("box => box.scrollTo(0, box.scrollHeight)")
    expect(hint).not_to_contain_text("↓")


@pytest.mark.parametrize("width", [1280, 390])
def test_runs_side_by_side(visit, table, width):
    net, usual = minnet.feedforward(2), {"validation": 0.25, "optimizer": "adam"}
    short = minnet.train(net, table, epochs=2, **usual)
    weighted = minnet.train(net, table, epochs=4, class_weights=[1, 3], **usual)
    page = visit({"short": short, HOSTILE: weighted}, width)
    assert page.locator("#different thead th").all_text_contents() == ["short", HOSTILE]
    assert page.locator("#different tbody tr > *").all_text_contents() == [
        *("epochs", "2", "4"),
        *("class_weights", "none", "1, 3"),
    ]
    for run in (short, weighted):
        accuracy = run.history["val_accuracy"][run.best_epoch - 1]
        assert f"{accuracy:.1%}" in page.text_content("#outcomes tbody tr")
        assert format_size(run.memory.peak) in page.text_content("#outcomes")
    page.press('[data-key="val_loss"]', "End")
    readout = page.text_content('[data-key="val_loss"] + .readout')
    assert readout == f"epoch 4 short ended {HOSTILE} {weighted.history['val_loss'][-1]:.4g}"
    assert not page.locator(".warning").count()

    old = Path(__file__).parents[1] / "storage/format1/runs/folder/run.json"
    assert "different samples" in visit({"new": short, "old": old}, width).text_content(".warning")
    readout = visit(weighted, width).text_content(".readout")
    assert "training, class-weighted" in readout and "validation, unweighted" in readout


def test_a_run_with_folds_shows_them_with_baselines_intervals_and_importance(visit, table):
    x = table[0]
    y = 5 * x[:, 1] + np.random.default_rng(1).normal(size=len(x))
    run = minnet.train(minnet.feedforward(2), (x, y), folds=3, epochs=10)
    page, rmse = visit(run, width=390), run.scores["folds"]["rmse"]
    assert page.text_content("h1") == f"RMSE {rmse:.4g} on held-out folds"
    assert f"the mean gives an RMSE of {y.std():.4g}" in page.text_content("#baselines")
    assert "A linear model" in page.text_content("#baselines")
    (drawn,) = record_of(run).run.quality.targets
    assert np.sqrt(np.mean(np.subtract(drawn.true, drawn.predicted) ** 2)) == pytest.approx(
        rmse, 1e-4
    )
    low, high = run.model.predict_interval(x[:1])
    assert f"±{(high - low).item() / 2:.4g}" in page.text_content(".targets figcaption")
    assert page.locator(".interval").count() == 1
    assert page.text_content("#importance th") == "1"
    assert page.locator("#trials li").count() == len(run.folds.trials)


def test_the_terminals_advice_is_on_the_page(visit, table):
    run = minnet.train(minnet.feedforward(30), table, epochs=2, optimizer="scg")
    assert visit(run).locator("#advice p").all_text_contents() == run.hints != []
    assert "--validation" in visit(replace(run, command="minnet train")).text_content("#advice")


def test_a_larger_budget_with_more_arithmetic_says_what_it_bought(visit, plan, tmp_path):
    record = record_of(plan)
    own = replace(record.plans[record.chosen], threads=2, extra_work=0.5)
    lean = replace(record.plans[0], threads=1, extra_work=0.25, needs_spill=False)
    path = tmp_path / "plan.json"
    path.write_text(to_json(replace(record, plans=[lean, own], chosen=1)), encoding="utf-8")
    assert "the room went to 2 threads instead of 1" in visit(path).text_content("#stop-costs")


def test_masks_lead_with_scores_and_name_the_class_under_the_pointer(visit, masks):
    page = visit(masks[0])
    assert page.text_content("h1") == f"Mean IoU {35 / 48 / 3:.3f} on the validation data"
    assert 'Try class_weights="balanced"' in page.text_content("#advice")
    assert f"accuracy of {35 / 48:.1%}" in page.text_content("#baselines")
    assert "no better than guessing" in page.text_content("#baselines")
    assert "pictures from the data" in page.text_content("#private")
    assert page.text_content(".warning") == "Never predicted: 2 of 3 classes (3, 9)."
    assert page.locator("#by-class .missed th").all_text_contents() == ["3", "9"]
    cells = page.locator("#confusion td[title]").all_text_contents()
    assert cells == ["", "24", "", "", "70", "", "", "2", ""]
    readout = page.text_content('[data-score="mean_iou"] + .readout')
    assert readout.endswith(f"validation {35 / 48 / 3:.3f}") and "training" not in readout
    mask = page.locator(".masks img").nth(1)
    box = mask.bounding_box()
    for across, down, name in (0.1, 0.5, 3), (0.3, 0.1, 9), (0.9, 0.9, 7):
        mask.hover(position={"x": across * box["width"], "y": down * box["height"]})
        assert page.text_content(".masks output") == f"here: true {name}, predicted 7"


def test_a_regression_reads_well_on_a_phone(visit, values):
    page = visit(values[0], width=390, rows=True)
    assert page.locator(".points").evaluate_all(
        "all => all.map(chart => chart.querySelectorAll('.dot').length)"
    ) == [500, 500]
    edge = page.locator(".points").first.bounding_box()["x"]
    assert page.locator(".points text").evaluate_all(
        "(all, edge) => all.every(text => text.getBoundingClientRect().left >= edge)", edge
    )
    last = page.locator("#predictions tbody td:not(.number)").nth(3).bounding_box()
    assert last["x"] + last["width"] < 390
    page.locator('#map [data-name="hessian"]').tap()
    assert page.inner_text("#picked").endswith("hessian") and selected(page) == "hessian"
    assert page.locator("#inspector").evaluate("box => box.scrollHeight <= box.clientHeight")
    assert "optimizer LM · loss mse of scaled targets" in page.text_content("header")


def test_branches_frozen_layers_bands_and_spilled_state_are_shown(visit, tuning):
    page = visit(tuning, width=390)
    for fact in ("in 4 bands of 16 rows", "Frozen: ", "In the spill store"):
        assert fact in page.text_content("#plan-notes")
    assert page.locator("#layer-rows .branch").all_text_contents() == ["in 6.body"]
    assert page.locator('#map [data-block="6"]').count()
    assert page.locator("#map .frozen").count() == 1
    assert page.locator("#layers .scroll").evaluate("box => box.scrollWidth <= box.clientWidth")
    assert page.locator("#layer-rows .remarks").first.inner_text().endswith("rows, frozen")
    heights = page.locator("#terms dt").evaluate_all("all => all.map(term => term.clientHeight)")
    assert max(heights) < 1.5 * min(heights) < 40  # no term breaks across lines


def test_a_transformer_shows_its_blocks_and_what_threads_hold_idle(visit):
    data = minnet.sequences(np.arange(64 * 12 + 1) % 65, 64)
    for threads in (1, 2):
        plan = minnet.plan(minnet.transformer(128, 2, 4), data, threads=threads, backend="numpy")
        page = visit(plan, width=390)
        assert page.locator("#layer-rows .block").all_text_contents() == ["block 1, and likewise 2"]
        assert bool(page.locator("#map .idle").count()) == (threads == 2)
        assert ("its own pace" in page.text_content("#plan-notes")) == (threads == 2)


def test_records_of_the_first_release_are_drawn(visit):
    tests = Path(__file__).parents[1]
    page = visit(tests / "storage/format1/runs/folder/run.json", rows=True)
    assert page.text_content("h1").startswith("Trained in")
    assert page.locator("#predictions tbody tr").count() == 8
    page = visit(tests / "report/format1/masks.json")
    page.locator(".masks img").first.hover()
    assert re.fullmatch("here: true [01], predicted [01]", page.text_content(".masks output"))


def test_hostile_names_stay_text(visit):
    x = np.linspace(-1, 1, 16)
    columns = extra("pandas").Index([HOSTILE, "not unicode \udcff"], dtype=object)
    frame = extra("pandas").DataFrame(np.c_[x, x], columns=columns)
    labels = np.where(x > 0, f"a{HOSTILE}", "plain")
    run = minnet.train(minnet.feedforward(2), (frame, labels), epochs=3)
    page = visit(replace(run, stop_reason=HOSTILE, command=HOSTILE), rows=True)
    assert page.text_content("#predictions th.number") == HOSTILE
    assert page.text_content("#by-class tbody th") == f"a{HOSTILE}"
    assert page.text_content("#predictions tr:last-child b") == f"a{HOSTILE}"
    assert HOSTILE in page.text_content("#training") and HOSTILE in page.text_content("#recipe")
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)

    layer = type(HOSTILE, (minnet.layers.Tanh,), {})()
    images = np.zeros((16, 4, 4, 3), np.uint8)
    net = minnet.Sequential(minnet.layers.Flatten(), layer, minnet.layers.Dense())
    page = visit(minnet.train(net, (images, labels), epochs=1))
    assert HOSTILE in page.text_content("#layer-rows")
    assert HOSTILE in page.text_content(".photos")
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalWidth)") == [4] * 12


def test_curves_give_the_history_even_where_it_is_not_finite(visit, run):
    history = run.history | {"loss": [1e4, math.nan, math.inf, 0.25, 0.125]}
    page = visit(replace(run, history=history, best_epoch=None))
    readout = page.locator(".readout").first
    assert "epoch 5" in readout.text_content() and "training 0.125" in readout.text_content()
    assert f"validation {history['val_loss'][-1]:.4g}" in readout.text_content()
    page.locator(".curve").first.press("Home")
    page.keyboard.press("ArrowRight")
    assert "epoch 2" in readout.text_content() and "not finite" in readout.text_content()
    assert "arithmetic" in page.text_content("#times")


def test_a_run_of_no_epochs_and_a_plan_to_predict(visit, run, table):
    page = visit(minnet.train(minnet.feedforward(2), table, epochs=0))
    assert "0 epochs" in page.text_content("#training")
    page = visit(run.model.plan(table[0]))
    assert page.text_content("h1").startswith("Prediction will take")
