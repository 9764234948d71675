"""`minnet.steps`, `clip`, and the best epoch's copy in the spill store."""

import numpy as np
import pytest
from budget.tools import bits, nothing_left
from oracle import assert_close, torch_loss, torch_twin
from support import extra

import minnet
from minnet.layers import BatchNorm, Dense, Tanh

RANDOM = np.random.default_rng(0)
DATA = X, Y = RANDOM.normal(size=(12, 50)), RANDOM.integers(0, 3, 12)
NET = minnet.Sequential(Dense(60), BatchNorm(), Tanh(), Dense())  # of several pieces
SPILLED = {"force": {"optimizer": "spill"}}


@pytest.mark.parametrize("where", [{}, SPILLED], ids=["kept", "spilled"])
@pytest.mark.parametrize("clip", [None, 0.5, 1000])
def test_each_steps_loss_gradients_and_weights_are_pytorchs(clip, where, minnet_backend):
    torch, start = extra("torch"), minnet.build(NET, DATA, dtype="float64", scale=None)
    twin = torch_twin(start)
    theirs = torch.optim.SGD(twin.parameters(), 0.1, 0.9, weight_decay=0.01)
    options = {"batch_size": 4, "epochs": 2, "shuffle": False, "backend": minnet_backend, **where}
    seen = []
    for step in minnet.steps(
        start, DATA, optimizer=minnet.SGD(0.1, 0.9, 0.01), clip=clip, **options
    ):
        rows = slice((step.number - 1) % 3 * 4, (step.number - 1) % 3 * 4 + 4)
        theirs.zero_grad()
        loss = torch_loss(twin, X[rows], Y[rows], None, None)
        loss.backward()
        length = torch.nn.utils.clip_grad_norm_(twin.parameters(), clip or np.inf)
        assert clip != 0.5 or length > 0.5
        wanted = {key: one.grad.numpy().copy() for key, one in twin.named_parameters()}
        theirs.step()
        assert step.loss == pytest.approx(loss.item(), rel=1e-9)
        assert_close(step.gradients(), wanted, 1e-9)
        state = {key: a.numpy() for key, a in twin.state_dict().items() if "tracked" not in key}
        assert_close(step.model.state_dict(), state, 1e-9)
        seen.append((step.number, step.epoch))
    assert seen == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2), (6, 2)]


def test_clipping_gives_the_same_bits_spilled_and_on_any_threads():
    net, options = minnet.feedforward(1500), {"clip": 0.1, "batch_size": 4, "epochs": 1}
    first, *others = (
        minnet.train(net, DATA, **options, **more)
        for more in ({"threads": 1}, {"threads": 2}, SPILLED)
    )
    assert [bits(run) for run in others] == [bits(first)] * 2


@pytest.mark.parametrize("optimizer", ["adam", "scg", "lm"])
def test_the_whole_loop_ends_with_the_model_that_train_returns(optimizer):
    net, data = minnet.feedforward(2), (X[:, :2], X[:, 2])
    options = {"optimizer": optimizer, "epochs": 5, "validation": 0.25, "dtype": "float64"}
    *_, last = minnet.steps(net, data, **options)
    trained = minnet.train(net, data, **options).model
    assert last.model.host_vector().tobytes() == trained.host_vector().tobytes()
    with pytest.raises(minnet.UsageError, match="inside the loop"):
        last.gradients()


@pytest.mark.parametrize("optimizer", ["scg", "lm"])
def test_whole_set_gradients_are_those_of_the_mean_loss(optimizer):
    data = X[:, :2], X[:, 2]
    start = minnet.build(minnet.feedforward(2), data, dtype="float64")
    for step in minnet.steps(start, data, optimizer=optimizer, epochs=1):
        at = step.model if optimizer == "scg" else start
        assert_close(step.gradients(), minnet.gradients(at, data)[1], 1e-9)
    assert step.number == 1


def test_leaving_the_loop_frees_the_arena_and_the_run_resumes(tmp_path):
    options = {"batch_size": 4, "epochs": 2, **SPILLED}
    with nothing_left():
        for step in minnet.steps(NET, DATA, checkpoint=tmp_path, **options):
            if step.number == 2:
                break
    assert (minnet.load(tmp_path).predict_proba(X) == step.model.predict_proba(X)).all()
    rest = list(minnet.steps(NET, DATA, checkpoint=tmp_path, **options))
    assert [step.number for step in rest] == [3, 4, 5, 6]
    whole = minnet.train(NET, DATA, **options).model
    assert rest[-1].model.host_vector().tobytes() == whole.host_vector().tobytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"clip": 0}, "above 0"),
        ({"clip": "1"}, "above 0"),
        ({"clip": 1, "optimizer": "scg"}, "adam"),
    ],
)
def test_a_bad_option_is_refused_at_the_call(options, words):
    with pytest.raises(minnet.UsageError, match=words):
        minnet.steps(NET, DATA, **options)


@pytest.mark.parametrize("optimizer", ["scg", minnet.Adam(0.05)])
def test_the_best_epochs_copy_can_be_spilled_and_resumed(optimizer, tmp_path, minnet_backend):
    net = minnet.feedforward(200)
    options = {"optimizer": optimizer, "validation": 0.25, "backend": minnet_backend}
    kept = minnet.train(net, DATA, epochs=6, **options)
    least = minnet.plan(net, DATA, spill=True, **options).minimum
    last = minnet.plan(net, DATA, spill=True, monitor="last", **options).minimum
    assert least == last < kept.plan.minimum
    for epochs in (3, 6):
        run = minnet.train(
            net, DATA, epochs=epochs, budget=least, spill=True, checkpoint=tmp_path, **options
        )
    assert "best weights" in run.plan.spilled_state
    assert run.best_epoch < 6
    assert bits(run) == bits(kept)


@pytest.mark.parametrize("held_out", [{}, {"validation": 0.3}])
def test_the_least_budget_covers_a_regressions_scores(held_out):
    x = np.random.default_rng(0).normal(size=(600, 1))
    options = {"loss": "huber", "optimizer": "sgd", "batch_size": 3, "epochs": 1, **held_out}
    least = minnet.plan(minnet.feedforward(4), (x, x), **options).minimum
    run = minnet.train(minnet.feedforward(4), (x, x), budget=least, **options)
    assert run.scores["validation" if held_out else "training"]["rmse"] < 1
