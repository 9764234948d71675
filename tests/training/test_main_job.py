"""Wide tables in little memory, and accuracy on real ones."""

import numpy as np
import pytest
from oracle import assert_same_bits
from support import extra, shared

import minnet


def test_a_wide_table_trains_in_4_mib_to_the_same_bits():
    random = np.random.default_rng(0)
    data = random.standard_normal((500, 5626), np.float32), random.normal(size=500)
    free, *others = (
        minnet.train(minnet.feedforward(10), data, epochs=5, backend="numpy", budget=b, threads=t)
        for b in (None, "4MiB")
        for t in (1, 2)
    )
    assert free.history["loss"][-1] < free.history["loss"][0] / 2
    for run in others:
        assert_same_bits(run.model, free.model)
        assert run.history == free.history
    for run in others[1:]:
        assert run.memory.peak == run.plan.peak <= 4 * 2**20 < free.plan.peak


@pytest.mark.parametrize(
    ("file", "hidden", "least"), [("TOX-171.mat", 10, 0.80), ("digits.csv.gz", 64, 0.96)]
)
def test_accuracy_on_a_fifth_held_out(file, hidden, least):
    extra("scipy")
    data, accuracies = minnet.read_table(shared(f"tables/{file}")), []
    for seed in range(5):
        rest, part = minnet.split(data, 0.2, seed)
        run = minnet.train(
            minnet.feedforward(hidden), rest, optimizer="scg", seed=seed, backend="numpy"
        )
        accuracies.append(run.model.evaluate(part)["accuracy"])
    assert np.mean(accuracies) >= least
