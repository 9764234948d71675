"""Transformers against PyTorch, and the three promises for them."""

import numpy as np
import pytest
import torch_gpt
from nets_under_test import resized, unsettled
from oracle import assert_close, assert_same_bits
from support import extra

import minnet
from minnet.exchange.pretrained import GPT2_HEADS
from minnet.layers import (
    GELU,
    Attention,
    Dense,
    Dropout,
    Embedding,
    LayerNorm,
    Residual,
    Unembedding,
)
from minnet.testing import gradcheck
from minnet.tuned import attention

LARGE = 700  # a vocabulary of more than one slice


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(attention, "TILE", 4)


def made_up(length=10, samples=3, vocabulary=11):
    tokens = np.random.default_rng(0).integers(0, vocabulary, length * samples + 1)
    tokens[2::5] = tokens[0]  # so that a row's gradient is a sum
    return minnet.sequences(tokens, length, vocabulary)


def built(net, data):
    weights = unsettled(minnet.build(net, data, dtype="float64").state_dict())
    weights = {key: array * (3 if array.ndim == 2 else 1) for key, array in weights.items()}
    return minnet.build(net, data, weights=weights, dtype="float64")


def one_block(causal, blockwise):
    embedding, (_, mlp), *end = minnet.transformer(8, 1, 2)
    block = minnet.Sequential(Residual(LayerNorm(), Attention(2, causal, blockwise)), mlp)
    return minnet.Sequential(embedding, block, *end)


@pytest.mark.parametrize(
    ("causal", "blockwise", "vocabulary", "resources"),
    [
        (True, True, 11, {}),
        (True, False, 11, {"debug": True}),
        (False, True, 11, {"backend": "sim"}),
        (False, False, 11, {"reference": True}),
        (True, True, LARGE, {"chunk_size": 1, "debug": True}),
        (True, True, LARGE, {"reference": True}),
        (True, False, LARGE, {"backend": "sim", "chunk_size": 2}),
        (True, True, LARGE, {"backend": resized("numpy", block_bytes=2**8)}),
    ],
)
def test_scores_and_gradients_are_pytorchs(causal, blockwise, vocabulary, resources):
    data = made_up(vocabulary=vocabulary)
    model = built(one_block(causal, blockwise), data)
    state = model.state_dict()
    for x, y in ((data.x, data.y), (data.x[:, :5], data.y[:, :5])):
        loss, gradients = minnet.gradients(model, (x, y), **resources)
        wanted_loss, wanted = torch_gpt.loss_and_gradients(state, x, y, 2, causal)
        assert loss == pytest.approx(wanted_loss, rel=1e-12)
        assert_close(torch_gpt.published(gradients), wanted, 1e-11)
        weights = torch_gpt.as_tensors(torch_gpt.published(state))
        scores = torch_gpt.scores(weights, x, 2, causal).numpy()
        assert_close({"y": model.forward(x, **resources)}, {"y": scores}, 1e-12)
    found = model.evaluate((x, y), **resources)
    assert found["loss"] == pytest.approx(wanted_loss, rel=1e-12)
    guessed = model.evaluate((x, scores.argmax(axis=-1)), **resources)
    assert guessed["accuracy"] == 1 > found["accuracy"]


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_pytorchs_to_the_last_digits(approximate):
    torch, x = extra("torch"), np.linspace(-15, 15, 601)
    y, dx, spare, slope = np.empty((4, len(x)))
    xp, tensor = minnet.backend.get_backend("numpy"), torch.tensor(x, requires_grad=True)
    GELU(approximate).forward(xp, x, y, spare)
    GELU(approximate).backward(xp, x, x, dx, spare, slope)
    wanted = torch.nn.functional.gelu(tensor, approximate="tanh" if approximate else "none")
    wanted.backward(tensor.detach())
    assert abs(y - wanted.detach().numpy()).max() < 1e-14
    assert abs(dx - tensor.grad.numpy()).max() < 1e-12


def test_a_net_of_ones_own_has_true_gradients():
    net = minnet.Sequential(Embedding(6), Dropout(0.2), Attention(3), Dense(5), GELU(), Dense())
    assert max(gradcheck(net, made_up(5, 2, 4)).values()) < 1e-6


@pytest.mark.parametrize("freeze", ["0", "1"])
def test_freezing_leaves_the_other_gradients_as_they_were(freeze):
    model = built(minnet.transformer(8, 2, 2), data := made_up())
    every, some = (minnet.gradients(model, data, freeze=one)[1] for one in (None, freeze))
    assert_close(some, {k: v for k, v in every.items() if not k.startswith(f"{freeze}.")}, 1e-12)


@pytest.mark.parametrize("extras", [{}, {"class_weights": np.ones(LARGE)}], ids=["fused", "plain"])
def test_every_budget_gives_the_same_bits_and_the_planned_peak(extras, minnet_backend):
    net, data = minnet.transformer(16, 2, 2), made_up(12, 6, LARGE)
    options = {"epochs": 1, "batch_size": 4, "spill": True, "backend": minnet_backend} | extras
    roomy = minnet.train(net, data, **options)
    least = roomy.plan.minimum
    assert least < 0.8 * roomy.plan.peak
    for budget in (least, (least + roomy.plan.peak) // 2):
        run = minnet.train(net, data, budget=budget, **options)
        assert run.memory.peak == run.plan.peak <= budget
        assert_same_bits(run.model, roomy.model)
    with pytest.raises(minnet.OutOfMemoryError):
        minnet.train(net, data, budget=least - 1, **options)


def test_threads_add_to_the_table_in_a_fixed_order(monkeypatch):
    monkeypatch.setattr(attention, "TILE", 128)
    net, data = minnet.transformer(32, 1, 2), made_up(128, 8, 4000)
    options = {"epochs": 1, "chunk_size": 4, "backend": "numpy"}
    one, many = (minnet.train(net, data, threads=n, **options) for n in (1, 3))
    assert many.plan.threads == 3
    assert_same_bits(one.model, many.model)


def test_memory_is_linear_in_the_length_unless_the_scores_are_kept(monkeypatch):
    monkeypatch.setattr(attention, "TILE", 128)

    def growth(blockwise):
        net = minnet.Sequential(Embedding(16), Attention(4, blockwise=blockwise), Unembedding())
        short, long = (minnet.plan(net, made_up(n, 1), threads=1).peak for n in (2048, 4096))
        return long / short

    assert growth(True) < 2.01
    assert growth(False) > 3.8


def test_the_vocabularys_scores_never_exist_whole():
    length = 512 if minnet.backend.default_backend().host_arrays else 2048  # larger blocks
    data = made_up(length, 2, 20_000)
    model = minnet.build(minnet.transformer(16, 1, 2), data)
    for plan in (minnet.plan(model, data, validation=data), model.plan(data, evaluate=True)):
        assert plan.peak < length * 20_000 * 4 / 2


def test_workers_train_what_one_process_does():
    extra("mpi4py")
    extra("cloudpickle")
    net, data = minnet.transformer(8, 1, 2), made_up(4, 7, LARGE)
    options = {"epochs": 1, "batch_size": 3, "dtype": "float64", "optimizer": minnet.SGD(0.1)}
    alone, together = (minnet.train(net, data, workers=n, **options).model for n in (1, 2))
    assert_close(together.state_dict(), alone.state_dict(), 1e-12)


@pytest.mark.parametrize("blockwise", [True, False])
@pytest.mark.parametrize(("prompt", "count"), [([3], 4), ([1, 4, 1, 5, 9, 2], 9)])
def test_the_cache_generates_what_whole_passes_would(prompt, count, blockwise, minnet_backend):
    model = built(minnet.transformer(8, 2, 2, blockwise=blockwise), made_up(vocabulary=LARGE))
    tokens, random = list(prompt), np.random.default_rng(5)
    for _ in range(count):  # with a little noise, or a random net would repeat one token
        scores = model.forward([tokens[-10:]])[0, -1]
        tokens.append(int(np.argmax(scores + 0.5 * random.gumbel(size=LARGE))))
    got = model.generate(prompt, count, temperature=0.5, seed=5, backend=minnet_backend)
    assert got.tolist() == tokens[len(prompt) :]
    assert model.generate(prompt, 1, temperature=0) == model.forward([prompt])[0, -1].argmax()


def test_tokens_are_drawn_with_the_softmaxs_chances():
    from minnet.model.generating import _draw

    random, chances = np.random.default_rng(0), np.array([0.1, 0.2, 0.7])
    drawn = [_draw(2 * np.log(chances), 2.0, random) for _ in range(3000)]
    assert np.bincount(drawn) / 3000 == pytest.approx(chances, abs=0.03)


def test_the_cache_is_in_the_plan():
    model = minnet.build(minnet.transformer(16, 3, 2), made_up(64))
    plan = model.plan([1, 2, 3], generate=30)
    caches = [one for one in plan.buffers if one.name.endswith("cache")]
    assert sum(one.size for one in caches) == 2 * 3 * 32 * 16 * 4
    assert {one.kind for one in caches} == {"caches"}
    assert "generation" in str(plan)
    with pytest.raises(minnet.OutOfMemoryError):
        model.generate([1, 2, 3], 30, budget=plan.minimum - 1)


def test_published_names_load_and_a_shorter_model_takes_the_first_positions():
    source = built(net := minnet.transformer(8, 2, 2), data := made_up())
    weights = {f"transformer.{k}": v for k, v in torch_gpt.published(source.state_dict()).items()}
    model = minnet.build(net, made_up(6), weights=weights, dtype="float64")
    assert np.array_equal(model.forward(data.x[:, :6]), source.forward(data.x[:, :6]))
    for other, its_data, words in (
        (minnet.transformer(8, 1, 2), data, r"transformer\(8, 2, 2\)"),
        (net, made_up(vocabulary=12), "vocabulary=11"),
        (net, made_up(11), "at most 10"),
    ):
        with pytest.raises(minnet.MinnetError, match=words):
            minnet.build(other, its_data, weights=weights)


def test_published_weights_that_would_compute_something_else_are_refused(monkeypatch):
    source = built(net := minnet.transformer(8, 2, 2), data := made_up())
    weights = torch_gpt.published(source.state_dict())
    minnet.build(net, data, weights=weights | {"lm_head.weight": weights["wte.weight"]})
    with pytest.raises(minnet.DataError, match="lm_head differs"):
        minnet.build(net, data, weights=weights | {"lm_head.weight": 2 * weights["wte.weight"]})
    monkeypatch.setitem(GPT2_HEADS, (8, 2), 4)  # as if that size had been published
    with pytest.raises(minnet.UsageError, match=r"must be transformer\(8, 2, 4\)"):
        minnet.build(net, data, weights=weights)


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([Dense()], "begins with Embedding"),
        ([Embedding(6), Attention(4), Dense()], "4 equal heads"),
        ([Embedding(6), Dense(5), Unembedding()], "width, 6, not 5"),
        ([Embedding(6, vocabulary=5), Dense()], "has 11 tokens"),
        ([Embedding(6), Embedding(6)], "first layer"),
        ([Embedding(6), Attention(2)], "end the net with Unembedding"),
    ],
)
def test_a_net_that_does_not_suit_tokens_says_why(layers, words):
    with pytest.raises(minnet.UsageError, match=words):
        minnet.plan(minnet.Sequential(*layers), made_up())
