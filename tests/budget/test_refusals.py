"""A run that cannot fit is refused at once, with remedies that work."""

import re

import numpy as np
import pytest
from budget.tools import images, nothing_left, train_within

import minnet
from minnet.memory import fail

SEGNET, MASKS = minnet.segnet((8, 8)), images(24)
TABLE = np.random.default_rng(0).standard_normal((80, 300)), np.arange(80) % 3
LARGE = images(2, (40, 40, 3))


def refusal_of(net, data, **options):
    with pytest.raises(minnet.OutOfMemoryError) as refused:
        minnet.train(net, data, **options)
    return refused.value


def remedies_in(error):
    """As keywords: each is written the way that a user would type it."""
    for text in str(error).partition("Any one of these fits: ")[2].removesuffix(".").split("; "):
        name, _, value = text.replace("no validation", "validation=None").partition("=")
        value = value.partition(" (")[0]
        words = {"True": True, "False": False, "None": None}
        yield name, int(value) if value.isdigit() else words.get(value, value.strip('"'))


@pytest.mark.parametrize(
    ("net", "data"),
    [
        (SEGNET, MASKS),
        (minnet.feedforward(10), TABLE),
        (minnet.feedforward(2), (TABLE[0][:2], [0, 1])),
    ],
    ids=["segnet", "scg", "scg on two rows"],
)
def test_the_minimum_trains_and_a_byte_less_is_refused_before_any_allocation(net, data):
    least = minnet.plan(net, data).minimum
    assert train_within(net, data, budget=least, epochs=1).plan.peak == least
    with nothing_left(), fail("allocation") as allocations:
        error = refusal_of(net, data, budget=least - 1)
    assert allocations.count == 0
    assert (error.needed, error.budget) == (least, least - 1)
    assert isinstance(error, MemoryError)


def test_a_refusal_says_what_holds_the_memory():
    lines = str(refusal_of(SEGNET, MASKS, budget="10KiB")).splitlines()
    assert re.fullmatch(r"training needs at least \S+ KiB, and the budget is 10.0 KiB\.", lines[0])
    assert lines[1].startswith("At the peak (training, step ")
    assert {line.split()[0] for line in lines[2:-1]} >= {"activations", "weights", "optimizer"}


@pytest.mark.parametrize(
    ("net", "data", "options", "expected"),
    [
        (SEGNET, MASKS, {"batch_size": 16}, {"spill", "batch_size", "optimizer"}),
        (SEGNET, MASKS, {"batch_size": 16, "recompute": False}, {"recompute"}),
        (SEGNET, MASKS, {"batch_size": 16, "reference": True}, {"reference"}),
        (SEGNET, MASKS, {"batch_size": 16, "force": {"0.conv2d.out": "keep"}}, {"force"}),
        (SEGNET, MASKS, {"batch_size": 1, "validation": LARGE}, {"validation"}),
        (minnet.feedforward(40), TABLE, {}, {"chunk_size"}),
    ],
    ids=["batch", "recompute", "reference", "force", "validation", "grain"],
)
def test_every_remedy_fits(small, net, data, options, expected):
    options = options | {"threads": 1, "epochs": 0, "backend": small}
    options["budget"] = minnet.plan(net, data, **options).minimum - 1
    remedies = dict(remedies_in(refusal_of(net, data, **options)))
    assert remedies.keys() >= expected | {"budget"}
    for name, value in remedies.items():
        run = train_within(net, data, **options | {name: value})
        assert name != "spill" or run.plan.spill_bytes


def test_largest_batch_fits_and_no_larger_one_does(small):
    net, data = minnet.segnet((8,)), images(60)
    options = {"threads": 1, "backend": small}
    least = {n: minnet.plan(net, data, batch_size=n, **options).minimum for n in (2, 5, 37, 60)}
    for start, budget in [(2, least[5]), (2, least[37] - 1), (5, least[37]), (5, least[60] - 1)]:
        options["budget"] = budget
        largest = minnet.plan(net, data, batch_size=start, **options).largest_batch
        assert minnet.plan(net, data, batch_size=largest, **options).peak <= budget
        for batch in (largest + 1, 60):
            assert f"batch_size={largest}" in str(
                refusal_of(net, data, batch_size=batch, **options)
            )
    assert minnet.plan(net, data, **options | {"budget": least[60]}).largest_batch is None


@pytest.mark.parametrize("best", [{"patience": 3}, {"monitor": "val_loss"}])
def test_doing_without_validation_names_the_options_that_must_go_with_it(best):
    options = {"batch_size": 1, "budget": minnet.plan(SEGNET, MASKS, batch_size=1).minimum}
    error = refusal_of(SEGNET, MASKS, validation=LARGE, **best, **options)
    assert "no validation, patience or monitor" in str(error)


@pytest.mark.parametrize("backend", ["numpy", "sim"])
def test_a_shuffle_that_outgrows_the_machine_is_named_with_its_cause(backend):
    data, augment = minnet.synthetic(8, (8, 8, 3), 3), minnet.Augment(repeat=10**12)
    with pytest.raises(minnet.OutOfMemoryError, match=r"order of samples.* shuffle .* repeat"):
        minnet.train(minnet.cnn((4,)), data, augment=augment, backend=backend)
