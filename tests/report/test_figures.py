"""Matplotlib figures, notebook views and the colours."""

import io
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageColor

import minnet
from minnet.report import plot_scores
from minnet.report.legend import KINDS

HOSTILE = "<script>$\\nonsense{$"

# Machado, Oliveira and Fernandes (2009), at full severity, for linear RGB
VISIONS = {
    "usual": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


@pytest.fixture
def arena():
    with minnet.Arena(4096) as arena:
        first = arena.alloc(256, name="first")
        arena.alloc(512, name=HOSTILE)
        arena.free(first)
        yield arena


def test_a_plan_figure_draws_every_buffer_and_the_live_bytes(plan):
    above, below = plan.plot().axes
    boxes = [tuple(path.get_extents().bounds) for path in above.collections[0].get_paths()]
    assert np.allclose(boxes, [(b.start, b.offset, b.end - b.start, b.size) for b in plan.buffers])
    assert below.patches[-2].get_data().values.tolist() == plan.live  # the top kind's edge
    assert below.lines[0].get_ydata()[0] == plan.budget


def test_a_run_figure_draws_the_history(run):
    loss, accuracy, _, by_class, confusion = run.plot().axes
    assert list(loss.lines[1].get_ydata()) == run.history["val_loss"]
    assert list(accuracy.lines[0].get_ydata()) == run.history["accuracy"]
    assert [label.get_text() for label in by_class.get_yticklabels()] == ["high", "low"]
    assert sum(int(cell.get_text()) for cell in confusion.texts) == 15


def test_a_run_of_masks_has_a_curve_of_mean_iou(masks):
    (curve,) = [axes for axes in masks[0].plot().axes if axes.get_title("left") == "Mean IoU"]
    assert [line.get_label() for line in curve.lines] == ["validation", "best epoch"]
    assert list(curve.lines[0].get_ydata()) == masks[0].history["val_mean_iou"]


def test_a_plans_figure_and_notebook_view_tell_what_the_map_cannot_show(tuning):
    for text in (tuning.plot().axes[0].get_xlabel(), tuning._repr_html_()):
        assert all(fact in text for fact in ("4 bands of 16 rows", "Frozen: ", "the spill store"))


def test_predicted_is_drawn_against_true_for_each_target(values):
    run, (x, y) = values
    for target, axes in enumerate(plot_scores(run.model, (x[:9], y[:9])).axes):
        wanted = np.column_stack([y[:9, target], run.model.predict(x[:9])[:, target]])
        np.testing.assert_allclose(axes.collections[0].get_offsets(), wanted, rtol=1e-6)
    assert target == 1


def test_a_class_that_is_never_predicted_is_marked_and_its_name_stays_text():
    x, y = np.zeros((6, 1)), np.array([HOSTILE, *"bbbbb"])
    figure = plot_scores(minnet.train(minnet.feedforward(1), (x, y), epochs=5).model, (x, y))
    assert [(text.get_text(), text.get_position()[1]) for text in figure.axes[0].texts] == [
        ("never predicted", 0)
    ]
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"


def test_an_arena_figure_draws_blocks_and_gaps_and_shows_in_a_notebook(arena):
    figure = arena.plot()
    bars = sorted((bar.get_x(), bar.get_width()) for bar in figure.axes[0].patches)
    assert bars == [(0, 1024), (1024, 2048), (3072, 1024)]
    assert Image.open(io.BytesIO(figure._repr_png_())).format == "PNG"  # "$" is not mathematics
    arena.release()
    assert "released" in arena.plot().axes[0].get_title("left")
    assert "released" in arena._repr_html_()


def test_notebook_views(plan, run, arena):
    assert f"{plan.peak:,} bytes" in plan._repr_html_()
    assert f"{run.history['loss'][-1]:.4g}" in run._repr_html_()
    assert "&lt;script&gt;" in arena._repr_html_() and "<script" not in arena._repr_html_()
    assert arena._repr_html_().count("(free)") == 2


def test_the_readme_picture_is_made_without_pyplot(tmp_path):
    script = Path(__file__).parents[2] / "docs" / "make_arena_map.py"
    code = (
        "import runpy, sys, minnet\n"
        "assert not {'matplotlib', 'jinja2'} & set(sys.modules)\n"
        "import matplotlib\n"
        "before = matplotlib.rcParams.copy()\n"
        "runpy.run_path(sys.argv.pop(1), run_name='__main__')\n"
        "assert 'matplotlib.pyplot' not in sys.modules\n"
        "assert dict.items(before) == dict.items(matplotlib.rcParams)\n"
    )
    subprocess.run([sys.executable, "-c", code, script, tmp_path / "map.png"], check=True)
    for picture in (tmp_path / "map.png", script.with_name("arena-map.png")):
        assert 10_000 < picture.stat().st_size < 150_000


def linear(color):
    values = np.array(ImageColor.getrgb(color)) / 255
    return np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def lab(rgb):
    ratios = TO_XYZ @ np.clip(rgb, 0, 1) / TO_XYZ.sum(axis=1)
    x, y, z = np.where(ratios > 0.008856, np.cbrt(ratios), 7.787 * ratios + 16 / 116)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISIONS)
def test_the_kinds_stay_apart_for_colour_blind_readers(vision):
    seen = {name: lab(np.dot(VISIONS[vision], linear(kind.color))) for name, kind in KINDS.items()}
    for one, other in combinations(seen, 2):
        assert np.linalg.norm(seen[one] - seen[other]) > 15, (one, other)  # about 2 is just visible


def test_labels_have_the_contrast_that_wcag_asks():
    for name, kind in KINDS.items():
        dark, light = sorted(TO_XYZ[1] @ linear(color) for color in (kind.color, kind.ink))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, name
