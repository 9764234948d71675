"""What minnet 0.2 stored in release2/, after two epochs of each of these runs, must go on opening.

expected.json has its history for four unbroken epochs. Never write the files again.
"""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import extra

import minnet

FILES = Path(__file__).parent / "release2"
EXPECTED = json.loads((FILES / "expected.json").read_text())
PIXELS = (np.arange(8 * 6 * 10 * 3) ** 2 % 251).astype(np.uint8).reshape(8, 6, 10, 3)
REPEATS = np.tile(PIXELS[:, 0, :2, 0] / 100, (4, 1)), np.arange(32) % 8 // 4


def arguments(name):
    """Today, repeated rows stay together, and the visits lose their id and their latest rows."""
    if name == "repeats":
        options = {"optimizer": minnet.Adam(0.3), "test": 0.25, "batch_size": 4}
        return minnet.feedforward(3), REPEATS, options
    if name == "visits":
        return minnet.feedforward(3), minnet.read_table(FILES / "visits.csv"), {}
    options = {"loss": "cross_entropy+dice", "augment": "flip", "monitor": "val_mean_iou"}
    return minnet.unet((2, 2)), (PIXELS, PIXELS[..., 0] // 90), options | {"freeze": [0]}


@pytest.mark.filterwarnings("ignore::minnet.MinnetWarning")
@pytest.mark.parametrize("name", ["repeats", "visits", "unet"])
def test_a_run_resumes_again_and_again_with_its_own_split_and_recipe(name, tmp_path):
    shutil.copy(FILES / name / "checkpoint.safetensors", tmp_path)
    for epochs in (3, 4):
        net, data, options = arguments(name)
        run = minnet.train(
            net, data, epochs=epochs, validation=0.25, checkpoint=tmp_path, **options
        )
        assert len(run.usage) == 1
    assert run.best_epoch == EXPECTED[name]["best_epoch"]
    for score in ("loss", "val_loss"):
        np.testing.assert_allclose(run.history[score], EXPECTED[name]["history"][score], rtol=2e-3)


@pytest.mark.parametrize("name", ["repeats", "unet"])
def test_a_pickled_run_opens_whole(name):
    run = pickle.loads(pickle.dumps(pickle.loads((FILES / name / "run.pickle").read_bytes())))
    assert run.model.vector[:6].tolist() == EXPECTED[name]["weights"]
    assert run.history["loss"] == EXPECTED[name]["history"]["loss"][:2]
    assert (run.recipe["split"], run.recipe["loss"]) == ("rows", run.model.loss.name)
    assert "2 epochs" in str(run)
    assert "budget 1.00 MiB" in str(run.plan)


def test_a_pickled_estimator_predicts_as_it_did():
    extra("sklearn")
    found = pickle.loads((FILES / "classifier.pickle").read_bytes()).predict_proba(REPEATS[0][:3])
    np.testing.assert_allclose(found, EXPECTED["classifier"], rtol=1e-9)


def test_a_pickled_net_opens_before_minnet_is_imported():
    code = "import pickle, sys; print(*pickle.load(sys.stdin.buffer)[:2])"
    given = (FILES / "net.pickle").read_bytes()
    shown = subprocess.run([sys.executable, "-c", code], input=given, capture_output=True)
    net, optimizer, *_ = pickle.loads(given)
    assert (len(net), optimizer) == (10, minnet.AdamW())
    assert shown.stdout.decode().strip() == f"{net} {optimizer}", shown.stderr
