"""A step as CUDA graphs. On the mock driver these are CuPy's own; otherwise the simulator's."""

from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
from budget.tools import Gate, bits
from nets_under_test import resized

import minnet
from minnet.backend import Backend, default_backend, get_backend
from minnet.layers import BatchNorm, Conv2d, Dense, Dropout, GlobalAvgPool, MaxPool, ReLU

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(14, 9, 11, 3)).astype("float32"), np.arange(14) % 3
BLOCK = Conv2d(9), BatchNorm(), ReLU()
NET = minnet.Sequential(*BLOCK, *BLOCK, MaxPool(), Dropout(0.25), GlobalAvgPool(), Dense())
DROPPING = minnet.Sequential(Dense(6), Dropout(0.5), Dense())


@pytest.fixture
def card():
    """With grains of one image, as large images have."""
    chosen = default_backend()
    return resized("sim" if chosen.host_arrays else chosen, grain_bytes=2**11, chunk_bytes=2**13)


def call_by_call(xp):
    return resized(xp, capture=partial(Backend.capture, xp))


def test_graphs_give_the_bits_of_call_by_call_runs_under_three_budgets(card):
    """The rate, the step's number and the dropout change at each step, and a batch is short."""
    recipe = {"epochs": 2, "batch_size": 6, "schedule": "cosine", "spill": True}
    roomy = minnet.plan(NET, IMAGES, backend=card, **recipe)
    wanted = bits(minnet.train(NET, IMAGES, backend=call_by_call(card), **recipe))
    for budget in (roomy.peak, (roomy.peak + roomy.minimum) // 2, roomy.minimum):
        run = minnet.train(NET, IMAGES, backend=card, budget=budget, **recipe)
        assert bits(run) == wanted
    assert run.plan.spill_bytes and run.plan.peak < roomy.peak


@pytest.mark.parametrize("force", [{}, {"0.conv2d.out": "spill", "optimizer": "spill"}])
def test_a_step_is_two_graphs_and_a_few_calls_and_only_an_epochs_last_is_waited_for(force):
    xp, seen = resized("sim", grain_bytes=2**11, chunk_bytes=2**13), []
    force = force | {"3.conv2d.out": "recompute"}
    options = {"callbacks": lambda _: seen.append(asdict(xp.card.counts)), "force": force}
    minnet.train(NET, [part[:12] for part in IMAGES], epochs=2, batch_size=4, backend=xp, **options)
    epoch = {name: seen[1][name] - seen[0][name] for name in seen[0]}
    assert (epoch["graphs"], epoch["waits"]) == (3 * 2, 1)
    assert epoch["calls"] <= 3 * 20 < epoch["launches"] / 5


@pytest.mark.parametrize("reads", [False, True])
def test_a_loop_over_steps_waits_only_for_the_losses_that_it_reads(reads):
    xp, data = resized("sim"), (IMAGES[0][:12, 0, 0], IMAGES[1][:12])
    steps, waits = [], []
    for step in minnet.steps(DROPPING, data, epochs=1, batch_size=2, backend=xp):
        assert not reads or step.loss > 0
        steps.append(step)
        waits.append(xp.card.counts.waits)
    assert waits[4] - waits[1] == 3 * reads
    on_the_cpu = minnet.steps(DROPPING, data, epochs=1, batch_size=2, backend="numpy")
    assert [s.loss for s in steps] == pytest.approx([s.loss for s in on_the_cpu], rel=1e-5)


def test_a_step_that_diverges_changes_no_weight_though_the_next_batch_has_begun(card):
    x, y = RANDOM.normal(size=(16, 3)).astype("float32"), RANDOM.normal(size=16)
    x[8] = 1e30
    recipe = {"optimizer": "sgd", "batch_size": 4, "shuffle": False, "scale": None, "epochs": 1}
    with pytest.warns(minnet.MinnetWarning, match="diverged"):
        run = minnet.train(DROPPING, (x, y), backend=card, **recipe)
    steps = minnet.steps(DROPPING, (x, y), backend=card, **recipe)
    _, second = next(steps), next(steps)
    np.testing.assert_equal(run.model.state_dict(), second.model.state_dict())
    steps.close()


def test_after_a_batch_with_no_label_the_dropout_is_still_that_of_numpy(card):
    x, masks = IMAGES[0][:8], RANDOM.integers(0, 2, (8, 9, 11))
    masks[2:4] = -1
    net = minnet.Sequential(Conv2d(4, 1), Dropout(0.5), Conv2d(None, 1))
    train = partial(minnet.train, net, (x, masks), epochs=2, batch_size=2, shuffle=False)
    found, wanted = (train(backend=xp).history["loss"] for xp in (card, "numpy"))
    assert found == pytest.approx(wanted, rel=1e-5)


def test_prediction_replays_graphs_for_its_chunks(card):
    replays = []

    def capture(calls):
        graph = card.capture(calls)
        return lambda: replays.append(graph) or graph()

    x = RANDOM.normal(size=(11, 8, 12, 3)).astype("float32")
    model = minnet.build(minnet.cnn(4), (x, np.arange(11) % 3), backend=card)
    found = model.predict_proba(x, chunk_size=2, backend=resized(card, capture=capture))
    # All but the first chunk and the short last. They lie at two alignments, in turn.
    assert replays == replays[:2] * 2
    wanted = model.predict_proba(x, chunk_size=2, backend=call_by_call(card))
    assert found.tobytes() == wanted.tobytes()


def test_a_users_layer_runs_call_by_call_and_is_named(card, capsys):
    net = minnet.Sequential(Conv2d(4), Gate(), GlobalAvgPool(), Dense())
    train = partial(minnet.train, net, IMAGES, epochs=2, batch_size=7)
    run = train(backend=card)
    assert "runs call by call: 1.gate." in capsys.readouterr().err
    assert bits(run) == bits(train(backend=call_by_call(card)))


def test_tf32_rounds_the_products_only_when_asked():
    x = RANDOM.normal(size=(4, 24, 24, 32)).astype("float32")
    net, data = minnet.Sequential(Conv2d(32), Conv2d(32, 5)), (x, x)
    model = minnet.build(net, data, scale=None, backend=get_backend("sim"))
    wanted = model.forward(x, backend="numpy", reference=True)
    rough, full = (
        np.linalg.norm(model.forward(x, precision=precision) - wanted) / np.linalg.norm(wanted)
        for precision in ("tf32", "full")
    )
    assert full < 2e-5 < rough < 5e-3
    with pytest.raises(minnet.UsageError, match="float32 on a GPU"):
        model.forward(x, backend="numpy", precision="tf32")
