"""What the built-in layers and losses can do, a user's own can."""

import warnings

import numpy as np
import pytest
from nets_under_test import check_differences, random_case, resized
from oracle import assert_close, assert_same_bits

import minnet
from minnet.layers import (
    BatchNorm,
    Conv2d,
    Dense,
    Embedding,
    Flatten,
    Layer,
    MaxPool,
    Parameter,
    Projection,
    ReLU,
    Residual,
    Tanh,
    Typed,
    Unembedding,
    Upsample,
)


class Norm(Layer):
    reach, cheap, init_gain = 0, True, 1 / 3

    def parameters(self, shape):
        return {
            "weight": Parameter(shape[-1:], mean=1),
            "bias": Parameter(shape[-1:]),
            "running_mean": Parameter(shape[-1:], trained=False),
            "running_var": Parameter(shape[-1:], mean=1, trained=False),
        }

    def batch_sums(self, shape):
        return {"sums": (2, shape[-1])}

    def batch_values(self, shape):
        return {"stats": (2, shape[-1])}

    def scratch(self, shape):
        return {"terms": Typed(shape, "float64")}

    def add_up(self, xp, x, sums, terms):
        for power in (1, 2):
            xp.power(x, power, out=terms)
            xp.sum(terms, axis=(0, 1, 2), out=sums[power - 1])

    def prepare(
        self, xp, samples, shape, running_mean, running_var, stats, sums=None,
        new_running_mean=None, new_running_var=None,
    ):  # fmt: skip
        (mean, spread), count = stats, samples * shape[0] * shape[1]
        mean[...], spread[...] = running_mean, running_var
        if sums is not None:
            xp.divide(sums, count, out=stats)
            xp.square(mean, out=new_running_var)
            spread -= new_running_var
            xp.copyto(new_running_mean, mean)
            xp.multiply(spread, count / (count - 1), out=new_running_var)
        spread += 1e-5
        xp.sqrt(spread, out=spread)

    def forward(self, xp, x, stats, weight, bias, y):
        xp.subtract(x, stats[0], out=y)
        y /= stats[1]
        y *= weight
        y += bias

    def add_up_gradients(self, xp, x, dy, stats, dweight, dbias, terms):
        self.forward(xp, x, stats, dy, 0, terms)
        xp.sum(terms, axis=(0, 1, 2), out=dweight)
        xp.copyto(terms, dy)
        xp.sum(terms, axis=(0, 1, 2), out=dbias)

    def backward(self, xp, samples, shape, x, dy, stats, weight, dweight, dbias, dx):
        self.forward(xp, x, stats, dweight, dbias, dx)
        dx /= -samples * shape[0] * shape[1]
        dx += dy
        dx *= weight
        dx /= stats[1]


class Pool(Layer):
    """2x2, for even sizes."""

    stride, reach = 2, 0
    CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))

    def output_shape(self, shape):
        return (shape[0] // 2, shape[1] // 2, shape[2])

    def saves(self, shape):
        return {"winner": Typed(self.output_shape(shape), "uint8")}

    def scratch(self, shape):
        return {"better": Typed(self.output_shape(shape), "uint8")}

    def forward(self, xp, x, y, winner, better):
        y.fill(-np.inf)
        winner.fill(0)
        for number, (row, column) in enumerate(self.CORNERS):
            xp.greater(x[:, row::2, column::2], y, out=better)
            better *= number
            xp.maximum(winner, better, out=winner)
            xp.maximum(y, x[:, row::2, column::2], out=y)

    def backward(self, xp, dy, winner, dx, better):
        for number, (row, column) in enumerate(self.CORNERS):
            xp.equal(winner, number, out=better)
            xp.multiply(dy, better, out=dx[:, row::2, column::2])


def net(norm, pool):
    block = Conv2d(6, bias=False), norm, ReLU()
    return minnet.Sequential(*block, pool, *block, Upsample(), Conv2d(None, 1))


MASKS = minnet.synthetic(6, (48, 20, 3), classes=3, masks=True)
RECIPE = {"epochs": 2, "batch_size": 4, "optimizer": minnet.SGD(0.1)}


@pytest.mark.parametrize("band_rows", [None, 8])
def test_an_own_batch_norm_and_pool_train_as_the_built_in_ones_do(band_rows):
    options = RECIPE | {"dtype": "float64", "band_rows": band_rows}
    own = minnet.train(net(Norm(), Pool()), MASKS, debug=True, **options)
    built_in = minnet.train(net(BatchNorm(), MaxPool()), MASKS, **options)
    assert (own.plan.bands, own.plan.passes) == (built_in.plan.bands, built_in.plan.passes)
    assert (own.plan.bands > 1) == bool(band_rows)
    assert_close(own.model.state_dict(), built_in.model.state_dict(), 1e-9)
    assert_close(
        *({"y": run.model.forward(MASKS, band_rows=band_rows)} for run in (own, built_in)), 1e-9
    )


def test_debug_allows_for_casting_the_float64_sums_in_a_float32_net():
    run = minnet.train(net(Norm(), Pool()), MASKS, debug=True, **RECIPE | {"epochs": 1})
    assert run.stop_reason.startswith("finished")


@pytest.mark.parametrize("band_rows", [None, 8])
def test_they_keep_the_three_promises(band_rows, tmp_path):
    options = RECIPE | {"band_rows": band_rows, "chunk_size": 1, "spill": tmp_path}
    free = minnet.train(net(Norm(), Pool()), MASKS, threads=2, **options)
    least = free.plan.minimum
    tight = minnet.train(net(Norm(), Pool()), MASKS, budget=least, threads=1, **options)
    assert tight.memory.peak == tight.plan.peak <= least < free.memory.peak == free.plan.peak
    assert_same_bits(free.model, tight.model)
    with pytest.raises(minnet.OutOfMemoryError):
        minnet.train(net(Norm(), Pool()), MASKS, budget=least - 1, **options)
    tight.model.save(tmp_path / "model.safetensors")
    assert_same_bits(minnet.load(tmp_path / "model.safetensors", layers=[Norm, Pool]), free.model)


class Gate(Residual):
    """body(x) times x."""

    reach = 0

    def forward(self, xp, x, other, y):
        xp.multiply(x, other, out=y)

    def backward(self, xp, x, other, dy, dx, dother):
        xp.multiply(dy, other, out=dx)
        xp.multiply(dy, x, out=dother)


@pytest.mark.parametrize("first", [False, True])
def test_an_own_join_of_two_branches_trains_and_is_saved(first, tmp_path):
    case = random_case([Gate(Conv2d(2))], (12, 5, 2), first=first)
    check_differences(case, band_rows=4)
    case.model.save(tmp_path / "model.safetensors")
    loaded = minnet.load(tmp_path / "model.safetensors", layers=[Gate])
    np.testing.assert_array_equal(loaded.forward(case.x), case.model.forward(case.x))
    with pytest.raises(minnet.UsageError, match=r"layers=\[Gate\]"):
        minnet.load(tmp_path / "model.safetensors")


class Noise(Layer):
    reach = 0

    def forward(self, xp, x, y, random=None):
        xp.multiply(x, 2**32 if random is None else random, out=y)
        y /= 2**32

    def backward(self, xp, dy, dx, random):
        self.forward(xp, dy, dx, random)


def test_own_random_numbers_are_the_same_in_both_directions_and_however_cut():
    case = random_case([Noise()], (12, 5, 2))
    check_differences(case)
    loss, whole = case.gradients()
    cut = case.gradients(band_rows=4, chunk_size=1, backend=resized("numpy", block_bytes=64))
    assert_close(cut[1], whole, 1e-12)
    assert case.gradients(seed=1)[0] != loss


class Balance(minnet.Loss):
    """The square of the whole batch's mean error."""

    batch_sums = 2

    def add_up(self, xp, y, targets, terms):
        xp.subtract(y, targets, out=terms[0])
        terms[1].fill(1)

    def of_sums(self, sums):
        return float(np.sum((sums[0] / sums[1]) ** 2))

    def backward(self, xp, y, targets, dy, sums):
        xp.divide(sums[0], sums[1], out=dy)
        xp.divide(dy, sums[1], out=dy)
        dy *= 2


def test_an_own_loss_may_need_sums_over_the_batch():
    case = random_case([Dense(2)], (3,), samples=9, first=True)
    loss, gradients = case.gradients(loss=Balance(), chunk_size=2)
    error = (case.model.forward(case.x) - case.y).mean(axis=0)
    assert loss == pytest.approx(np.sum(error**2), rel=1e-12)
    wanted = {"0.bias": 2 * error, "0.weight": 2 * np.outer(error, case.x.mean(axis=0))}
    assert_close(gradients, wanted, 1e-12)


class Brier(minnet.Loss):
    """The squared error of the probabilities."""

    def forward(self, xp, y, targets, loss, *, p):
        xp.subtract(p, targets, out=loss)
        xp.square(loss, out=loss)

    def backward(self, xp, y, targets, dy, terms, *, p):
        xp.subtract(p, targets, out=dy)
        dy *= p
        xp.sum(dy, axis=1, out=terms[:, 0])
        xp.subtract(p, targets, out=dy)
        dy -= terms[:, :1]
        dy *= p
        dy *= 2


def test_an_own_loss_may_read_the_softmax():
    x, labels = np.random.default_rng(0).normal(size=(9, 3)), np.arange(9) % 4
    model = minnet.build(minnet.Sequential(Dense()), (x, labels), loss=Brier(), dtype="float64")
    wanted = np.sum((model.predict_proba(x) - np.eye(4)[labels]) ** 2) / 9
    assert minnet.gradients(model, (x, labels))[0] == pytest.approx(wanted, rel=1e-12)
    minnet.testing.gradcheck(model, (x, labels))


class Insistent(Conv2d):
    """Its `backward` has no defaults, so it writes every gradient whether or not that is needed."""

    reach = 1

    def backward(self, xp, x, weight, dy, taps, dx, dweight, dbias):
        super().backward(xp, x, weight, dy, taps, dx, dweight, dbias)


@pytest.mark.parametrize("freeze", [None, 1])
def test_an_own_layer_may_write_gradients_that_none_needs(freeze):
    own, built_in = (
        random_case([kind(2), kind(2), Conv2d(2)], (12, 5, 2), first=True)
        for kind in (Insistent, Conv2d)
    )
    found = own.gradients(freeze=freeze, band_rows=4, debug=True)[1]
    assert_close(found, built_in.gradients(freeze=freeze)[1], 1e-12)


class Mean(Layer):
    """Over the image, which it may be given some rows at a time."""

    reach = 0

    def output_shape(self, shape):
        return shape[2:]

    def forward(self, xp, x, y, shape):
        xp.sum(x, axis=(1, 2), out=y)
        y /= shape[0] * shape[1]

    def backward(self, xp, dy, dx, shape):
        xp.divide(dy[:, None, None], shape[0] * shape[1], out=dx)


def test_an_own_sum_over_the_rows_adds_up_its_bands():
    case = random_case([Mean()], (12, 5, 2))
    assert_close(case.gradients(band_rows=4)[1], case.gradients()[1], 1e-12)


class EvenRows(Layer):
    """The first of each two rows, and not an odd one at the end. It saves a mark of -1."""

    reach, stride = 0, 2

    def output_shape(self, shape):
        return (shape[0] // 2, *shape[1:])

    def saves(self, shape):
        return {"marks": Typed(self.output_shape(shape), "int8")}

    def forward(self, xp, x, y, marks):
        xp.copyto(y, x[:, :-1:2])
        marks.fill(-1)

    def backward(self, xp, dy, dx):
        dx.fill(0)
        xp.copyto(dx[:, :-1:2], dy)


@pytest.mark.parametrize("debug", [False, True])
def test_an_own_layer_may_save_any_integer_and_have_a_band_with_no_output(debug):
    case = random_case([EvenRows()], (9, 5, 2))
    assert_close(case.gradients(band_rows=4, debug=debug)[1], case.gradients()[1], 1e-12)


class ByHeight(Layer):
    def constants(self, shape):
        return {"height": np.array([float(shape[0])])}

    def forward(self, xp, x, height, y):
        xp.multiply(x, height, out=y)

    def backward(self, xp, dy, height, dx):
        xp.multiply(dy, height, out=dx)


def test_constants_that_depend_on_the_size_suit_both_crops_and_whole_images():
    net = minnet.Sequential(ByHeight(), Conv2d(None, 1))
    run = minnet.train(net, MASKS, validation=MASKS, augment="crop:8x8", epochs=1)
    assert run.history["val_loss"] == [pytest.approx(run.model.evaluate(MASKS)["loss"], rel=1e-5)]


def test_branches_that_flatten_an_image_in_bands_get_its_gradient():
    case = random_case([Residual(Flatten(), Tanh(), shortcut=Flatten())], (9, 5, 2))
    assert_close(case.gradients(band_rows=2)[1], case.gradients(reference=True)[1], 1e-12)


def test_an_own_setting_named_gain_leaves_the_first_weights_alone():
    loud = ByHeight()
    loud.gain = 100
    nets = (minnet.Sequential(Conv2d(2), layer, Conv2d(None)) for layer in (loud, ByHeight()))
    assert_same_bits(*(minnet.build(net, MASKS) for net in nets))


def test_an_own_last_layer_may_have_a_setting_named_bounds():
    last, x = Layer(), np.arange(8.0)[:, None] / 3
    last.bounds = 6.0
    last.forward = lambda xp, x, y: xp.copyto(y, x)
    last.backward = lambda xp, dy, dx: xp.copyto(dx, dy)
    with warnings.catch_warnings(action="error"):  # none that it cannot reach the targets
        minnet.plan(minnet.Sequential(Dense(), last), (x, x), optimizer="sgd")


TOKENS = minnet.sequences(np.arange(25) % 7, 8, 7)


def test_a_projection_takes_tokens_one_by_one_as_a_dense_layer_does():
    net = minnet.Sequential(Embedding(4), Projection(None))
    model = minnet.build(net, TOKENS, dtype="float64")
    weights, tokens = model.state_dict(), [3, 1, 4]
    wanted = (weights["0.weight"][tokens] + weights["0.positions"][:3]) @ weights["1.weight"].T
    np.testing.assert_allclose(model.forward([tokens])[0], wanted, atol=1e-12)


class PlusFirst(Layer):
    """Adds the first token to every one."""

    def caches(self, shape):
        return {"kept": shape}

    def forward(self, xp, x, y, kept=None, start=None):
        if start == 0:
            xp.copyto(kept[0], x[0, 0])
        xp.add(x, x[:, :1] if kept is None else kept[0], out=y)


def test_an_own_cache_lasts_from_one_token_to_the_next():
    model = minnet.build(minnet.Sequential(Embedding(4), PlusFirst(), Unembedding()), TOKENS)
    tokens = [3, 1]
    for _ in range(4):
        tokens.append(int(model.forward([tokens])[0, -1].argmax()))
    assert model.generate(tokens[:2], 4, temperature=0).tolist() == tokens[2:]
