"""The plain layers, PyTorch and ONNX Runtime as parties to a comparison."""

import pytest
from nets_under_test import EXAMPLES, IMAGE, random_case
from support import extra

import minnet
from minnet import layers
from minnet.testing import BackendsDiffer, compare_backends

PARTIES = ("reference", "torch", "onnx")
OF_TOKENS = (layers.Embedding, layers.Attention, layers.Unembedding)
extra("torch"), extra("onnxruntime")


def compare(chain, parties=PARTIES, shape=IMAGE):
    case = random_case(chain, shape, samples=2)
    return compare_backends(case.model, (case.x, case.y), parties)


@pytest.mark.parametrize(
    "kind", [k for k in EXAMPLES if k not in OF_TOKENS], ids=lambda k: k.__name__
)
def test_every_layer_has_its_form_in_each_peer(kind):
    for example in EXAMPLES[kind]:
        comparison = compare(example)
        assert {found.backend for found in comparison.differences} == {"torch", "onnx"}
        assert len(comparison.not_compared) == issubclass(kind, layers.Dropout)


def test_a_flattened_image_keeps_its_order_in_each_peer():
    norms = layers.BatchNorm(), layers.LayerNorm(), layers.GroupNorm(3)
    chain = [layers.Flatten(), *norms, layers.Skip(layers.Dense(2)), layers.Pad(channels=(1, 0))]
    assert not compare(chain, shape=(2, 3, 4)).not_compared


@pytest.mark.parametrize("peer", ["torch", "onnx"])
def test_a_peer_finds_a_fault_that_all_of_minnet_shares(peer, monkeypatch):
    monkeypatch.setattr(layers.activations, "sigmoid", lambda xp, x, out: xp.tanh(x, out=out))
    with pytest.raises(BackendsDiffer, match=rf"is {peer}: layer 2 \(SiLU\), output"):
        compare([layers.ReLU(), layers.SiLU(), layers.Tanh()], ("numpy", "reference", peer))


class Negative(layers.Layer):
    def forward(self, xp, x, y):
        xp.negative(x, out=y)

    def backward(self, xp, dy, dx):
        xp.negative(dy, out=dx)


def test_an_own_layer_is_not_compared_and_the_rest_are():
    comparison = compare([Negative(), layers.Conv2d(2)])
    assert "Not compared on onnx: layer 1 (Negative)" in str(comparison)
    assert [found.layer for found in comparison.differences if found.backend == "torch"] == [0, 2]
    with pytest.raises(minnet.UsageError, match="layer 1, Negative"):
        random_case([Negative()], IMAGE).model.to_torch()
