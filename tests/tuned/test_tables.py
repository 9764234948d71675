"""Every entry of the backend's table, against the layers and losses as they are written."""

from itertools import combinations, product

import numpy as np
import pytest
from nets_under_test import EXAMPLES, IMAGE, TOKEN_EXAMPLES, check_plain, random_case, resized
from oracle import assert_close

import minnet
from minnet.backend import get_backend
from minnet.layers import Conv2d
from minnet.losses import FOR_CLASSES
from minnet.tuned import table_for


def entries():
    """Those of any backend. A test of one that the chosen backend lacks holds the plain form."""
    tables = [table_for(get_backend(name)) for name in ("numpy", "sim")]
    kinds = [kinds for table in tables for kinds in (*table.chains, *zip(table.layers))]
    return list(dict.fromkeys(kinds))


@pytest.mark.parametrize("kinds", entries(), ids=lambda kinds: "+".join(k.__name__ for k in kinds))
def test_an_entry_computes_what_the_plain_layers_do(kinds, minnet_backend, monkeypatch):
    xp = resized(minnet_backend, block_bytes=2**13)  # so that the work is cut up
    table, accepted = table_for(xp), []
    part, key = (table.chains, kinds) if len(kinds) > 1 else (table.layers, kinds[0])
    if entry := part.get(key):

        def watched(*arguments):
            accepted.append(entry(*arguments))
            return accepted[-1]

        monkeypatch.setitem(part, key, watched)
    for examples in product(*((EXAMPLES | TOKEN_EXAMPLES)[kind] for kind in kinds)):
        layers = [layer for example in examples for layer in example]
        case = random_case(layers, IMAGE)
        check_plain(case, backend=xp)
        if any(key.startswith("1.") for key in case.model.state_dict()):
            frozen = case.gradients(freeze=1, backend=xp)[1]
            assert_close(
                frozen, case.gradients(freeze=1, reference=True, backend="numpy")[1], 1e-10
            )
    assert not entry or any(accepted), "no example reaches this entry"


SUMS = ["+".join(names) for count in (1, 2, 3) for names in combinations(FOR_CLASSES, count)]


@pytest.mark.parametrize("loss", SUMS)
def test_the_tuned_loss_computes_what_the_plain_ones_do(loss, minnet_backend):
    random = np.random.default_rng(0)
    data = random.normal(size=(3, *IMAGE)), random.integers(-1, 4, (3, *IMAGE[:2]))
    model = minnet.build(minnet.Sequential(Conv2d(None, 1)), data, dtype="float64", loss=loss)
    weights = {"class_weights": None if loss == "dice" else [1, 2, 0.5, 3]}
    xp = resized(minnet_backend, block_bytes=2**11)
    tuned = minnet.gradients(model, data, backend=xp, **weights)
    plain = minnet.gradients(model, data, backend=xp, reference=True, **weights)
    assert tuned[0] == pytest.approx(plain[0], rel=1e-12)
    assert_close(tuned[1], plain[1], 1e-10)
