"""Arrays, users' objects, the choice of task, splits and synthetic images."""

import pickle
import tracemalloc

import numpy as np
import pytest

import minnet
from minnet.data import as_dataset, fit_schema, split, synthetic
from minnet.errors import DataError, UsageError

X = np.arange(240.0).reshape(120, 2)
IMAGES = np.zeros((4, 6, 5), np.uint8)


class Samples:
    def __init__(self, x, y, **attributes):
        self.x, self.y, self.reads = x, y, 0
        vars(self).update(attributes)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index], self.y[index]


@pytest.mark.parametrize("wrap", [lambda x, y: (x, y), Samples])
@pytest.mark.parametrize(
    ("x", "y", "classes", "shape"),
    [
        (X, np.arange(120) % 2 * 2 + 2, [2, 4], ()),
        (X, np.arange(120.0) % 40, list(range(40)), ()),
        (X, np.arange(120) % 100, None, (1,)),
        (X[:5], np.array([150, 320, 275, 990, 410]), None, (1,)),
        (X[:4], np.array([[0], [1], [1], [0]]), [0, 1], ()),
        (X[:3], ["b", "a", "b"], ["a", "b"], ()),
        (X[:3], np.eye(3), [0, 1, 2], ()),
        (X[:3], np.ones((3, 2)), None, (2,)),
        (X, X[:, 0] / 7, None, (1,)),
        (IMAGES, np.arange(120).reshape(4, 6, 5) % 3 * 4 - 1, [3, 7], (6, 5)),
        (IMAGES, np.full((4, 6, 5), 0.5), None, (6, 5, 1)),
    ],
)
def test_the_task_is_chosen_and_announced(wrap, x, y, classes, shape, capsys):
    data = as_dataset(wrap(x, y))
    assert (data.classes, data.target_shape) == (classes, shape)
    assert ("regression of" in capsys.readouterr().err) == (classes is None)
    assert np.shape(data[-1][1]) == shape and len(list(data)) == len(x)
    with pytest.raises(IndexError):
        data[len(x)]


def test_task_overrides_the_guess():
    guessed = as_dataset((X, np.arange(120) % 3))
    assert as_dataset(guessed, "regression")[2][1].tolist() == [2.0] and guessed.classes == [
        0,
        1,
        2,
    ]
    assert len(as_dataset((X, np.arange(120)), "classification").classes) == 120
    assert as_dataset(split(guessed, 0.5)[0], "regression").classes is None
    with pytest.raises(UsageError):
        as_dataset(guessed, "clustering")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X[:3], [0.5, np.nan, 1]), "sample 1 is nan"),
        ((X[:3], ["a", float("nan"), "b"]), "sample 1 is nan"),
        ((X[:3], ["a", "b", None]), "sample 2 is None"),
        (([[1, 2], [3, np.inf]], [0, 1]), "sample 1 holds inf in column 1"),
        ((np.full((2, 3, 3), np.nan), [0, 1]), "must be finite"),
        ((X[:0], []), "empty"),
        ((X[:3], [1, 1, 1]), "every target is 1"),
        (([[1, 2], [3]], [0, 1]), "equal samples"),
        ((X + 1j, X[:, 0]), "real numbers"),
        (X, "pair"),
        ("iris.csv", "read_table"),
        (Samples([], []), "empty"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(DataError, match=message):
        as_dataset(data)


def test_all_void_data_is_refused():
    void = np.full(IMAGES.shape, -1)
    with pytest.raises(DataError, match="nothing to learn"):
        as_dataset((IMAGES, void))
    with pytest.raises(DataError, match="nothing to learn"):
        fit_schema(as_dataset(Samples(IMAGES, void, classes=["a", "b"])))


@pytest.mark.parametrize(("x", "y"), [((4096, 400), (400,)), ((5626, 500), (1, 500))])
def test_arrays_the_wrong_way_round(x, y):
    with pytest.raises(DataError, match="transpose"):
        as_dataset((np.zeros(x, np.uint8), np.zeros(y)))


def test_channels_first_is_refused_unless_they_are_said_to_be_last():
    data = np.zeros((2, 3, 16, 16)), [0, 1]
    with pytest.raises(DataError, match=r"moveaxis.*channels_last=True"):
        as_dataset(data)
    assert as_dataset(as_dataset(data, channels_last=True)).input_shape == (3, 16, 16)
    assert as_dataset((np.zeros((2, 1, 100, 12)), [0, 1])).input_shape == (1, 100, 12)


def test_a_run_on_what_seems_channels_first_resumes_as_it_began(tmp_path):
    data, net = (np.zeros((2, 1, 5, 5)), [0, 1]), minnet.feedforward(2)
    options = {"optimizer": "adam", "checkpoint": tmp_path}
    minnet.train(net, as_dataset(data, channels_last=True), epochs=1, **options)
    assert len(minnet.train(net, data, epochs=2, **options).usage) == 1


def test_an_object_with_classes_is_not_scanned_but_each_sample_is_checked():
    x = [np.zeros(2), np.zeros(3), np.array([0, np.nan]), np.zeros(2), np.zeros(2)]
    samples = Samples(x, [1, 0, 0, 2, -1], classes=["z", "a"])
    data = as_dataset(samples)
    assert samples.reads == 1 and data.classes == ["z", "a"]
    assert (data[0][1], data[4][1]) == (1, -1)
    for index in (1, 2, 3):
        with pytest.raises(DataError, match=f"sample {index}"):
            data[index]


def test_a_memory_map_is_never_copied_and_pickles_by_name(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((2000, 2000), np.float32))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")[100:, ::-1]
    tracemalloc.start()
    train, _ = split((x, np.arange(1900) % 2), 0.2)
    fit_schema(train)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 5
    packed = pickle.dumps(train)
    assert len(packed) < 50_000
    assert np.array_equal(pickle.loads(packed)[7][0], x[train.indices[7]])


def test_fingerprints_follow_the_content():
    y = np.arange(120) % 2
    changed = X.copy()
    changed[77, 1] += 1
    prints = [
        as_dataset(d).fingerprint() for d in [(X, y), (X.copy("F"), y), (changed, y), (X, 1 - y)]
    ]
    assert prints[0] == prints[1] and len(set(prints)) == 3
    assert split((X, y), 0.2, 0)[0].fingerprint() != split((X, y), 0.2, 1)[0].fingerprint()


def test_split_is_stratified_complete_and_seeded():
    y = np.repeat([0, 1, 2, 3], [80, 30, 9, 1])
    rest, part = split((X, y), 0.2)
    assert part.class_counts().counts.tolist() == [16, 6, 2, 0]
    assert sorted([*rest.indices, *part.indices]) == list(range(120))
    assert np.array_equal(part.indices, split((X, y), 0.2)[1].indices)
    inner = split(rest, 0.5)[1]
    assert all(y[int(x[0]) // 2] == label for x, label in inner)
    assert set(inner.indices) < set(rest.indices)
    for fraction in (0, 1, 20, "0.2"):
        with pytest.raises(UsageError):
            split((X, y), fraction)
    with pytest.raises(DataError, match="too few"):
        split((X[:2], [0, 1]), 0.5)


@pytest.mark.parametrize("shape", [(12, 9), (12, 9, 3)])
def test_synthetic_classes_look_the_same_under_any_seed(shape):
    means = np.array([x.mean((0, 1)) for x, _ in synthetic(4, shape, 4)])
    for x, label in synthetic(20, shape, 4, seed=1):
        assert np.abs(means - x.mean((0, 1))).sum(1).argmin() == label
    masked = synthetic(10, shape, 4, masks=True, seed=2)
    for x, mask in masked:
        nearest = np.abs(x[:, :, None] - means).sum(-1).argmin(-1)
        assert (nearest == mask).mean() > 0.8
    assert masked.class_counts().counts.all() and np.array_equal(masked[3][0], masked[3][0])
