"""Runs that minnet 0.1 began, on files that are read otherwise today.

In format1/runs, `stacks` are TIFFs of two pages and four bands, the masks in `strays` have a stray
pixel each, and `drawn` is transparent in places. Each checkpoint is from after one epoch.
"""

import pickle
import shutil

import numpy as np
import pytest
from stored_images import STORED

import minnet
from minnet.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::minnet.errors.MinnetWarning")

LOSSES = {"masks": [1.047393, 1.045331, 1.043261], "classes": [0.705357, 0.699265, 0.693241]}


@pytest.fixture(autouse=True)
def _among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "runs", tmp_path / "runs"))
    # These images are full of ties in pooling, which a GPU's tiles break otherwise than LOSSES did.
    with minnet.backend.using("numpy"):
        yield


@pytest.mark.parametrize("run", LOSSES)
def test_the_same_program_resumes_again_and_again(run):
    for epochs in (2, 3):
        if run == "masks":
            net, data = minnet.segnet((2,)), minnet.read_segmentation("stacks", "strays")
        else:
            net, data = minnet.cnn((2,)), minnet.read_images("drawn")
        result = minnet.train(net, data, epochs=epochs, checkpoint=run)
        assert len(result.usage) == 1
    np.testing.assert_allclose(result.history["loss"], LOSSES[run], rtol=1e-4)


def test_the_same_command_resumes():
    data = "stacks --masks strays --validation 0"
    assert not main(f"train {data} --net segnet:2 --epochs 3 --out masks".split())
    losses = np.loadtxt("masks/history.csv", delimiter=",", skiprows=1)[:, 1]
    np.testing.assert_allclose(losses, LOSSES["masks"], rtol=1e-4)


@pytest.mark.parametrize("version", ["0.1", "0.2"])
def test_a_pickled_data_set_gives_the_samples_that_it_gave(version):
    """Each was pickled by that version, with its folder made relative, beside its fingerprint."""
    stored = STORED.parent / "pickles" / f"{version}.pickle"
    for data, fingerprint in pickle.loads(stored.read_bytes()):
        assert pickle.loads(pickle.dumps(data)).fingerprint() == fingerprint
        assert data.outside()["image decoder"] > 0


def test_an_option_that_is_given_is_not_overruled():
    data = minnet.read_images("drawn", background="white")
    with pytest.raises(minnet.MinnetError, match="different run"):
        minnet.train(minnet.cnn((2,)), data, epochs=2, checkpoint="classes")
