"""What minnet 0.2 stored in release2/misread/ after two epochs, on files that it read badly.

It took 950,- for a loss, ages in two units for categories, a line of settings for the header, and
a colour for part of a class's name. expected.json has its results. Never write the files again.
"""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import minnet
from minnet.cli import main
from minnet.errors import DataError, UsageError

FILES = Path(__file__).parent / "release2" / "misread"
EXPECTED = json.loads((FILES / "expected.json").read_text())
CLASSES = ["0 0 0 255 water", "0 128 0 255 forest"]


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "copy"))


def resume(name, epochs=3, **options):
    table = minnet.read_table(f"{name}.csv", **options)
    net = minnet.feedforward(2)
    return minnet.train(net, table, optimizer="adam", epochs=epochs, checkpoint=name)


def masks():
    return minnet.read_segmentation("images", "masks", names="names.txt")


def resume_masks(epochs=3):
    return minnet.train(minnet.unet((2, 2)), masks(), epochs=epochs, checkpoint="named")


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.mark.parametrize(("name", "options"), [("prices", {}), ("ages", {"categorical": "age"})])
def test_a_model_reads_its_file_as_it_did(name, options):
    model, path = minnet.load(name), f"{name}.csv"
    for data in (path, minnet.read_table(path, **options)):
        found = model.predict_proba(data)
        np.testing.assert_allclose(found, EXPECTED[name]["probabilities"], atol=1e-5)


def test_a_model_reads_a_file_that_its_version_refused():
    Path("new.csv").write_text("price,y\n'12,50',a\n'12,50',b\n'12,50',a\n")
    found = minnet.load("prices").predict_proba("new.csv")
    np.testing.assert_allclose(found, [EXPECTED["prices"]["probabilities"][2]] * 3, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("prices", {}), ("ages", {"categorical": "age"})])
def test_a_run_resumes_again_and_again(name, options):
    for epochs in (3, 4):
        run = resume(name, epochs, **options)
        assert (len(run.usage), run.history["loss"][:2]) == (1, EXPECTED[name]["loss"])


@pytest.mark.parametrize(
    "command",
    [
        "ages.csv --optimizer adam --out shell",
        "images --masks masks --names names.txt --net unet:2,2 --validation 0 --out shell_masks",
    ],
)
def test_the_same_command_resumes(command):
    assert main(["train", *command.split(), "--epochs", "3"]) == 0
    assert len(Path(command.split()[-1], "history.csv").read_text().splitlines()) == 4


def test_masks_keep_the_names_that_the_run_began_with():
    assert masks().classes == ["water", "forest"]
    assert minnet.load("named").schema.source(masks()).dataset.classes == CLASSES
    for epochs in (3, 4):
        run = resume_masks(epochs)
        assert (len(run.usage), run.model.classes) == (1, CLASSES)


def test_a_file_that_has_changed_is_refused():
    edit("prices.csv", "12,50", "13,50")
    edit("names.txt", "forest", "wood")
    for again in (lambda: resume("prices"), resume_masks):
        with pytest.raises(UsageError, match="the training data has changed"):
            again()


def test_a_reading_that_cannot_be_repeated_is_named_as_the_cause():
    with pytest.raises(UsageError, match=r"0\.2 misread it.*minnet.load opens its weights"):
        resume("settings")
    assert minnet.load("settings").classes == ["a", "b"]


@pytest.mark.skipif(os.name == "nt", reason="the pickle holds a POSIX path")
def test_a_pickled_run_opens_without_a_table_that_cannot_be_read_as_it_was():
    with pytest.warns(minnet.MinnetWarning, match=r"only its model and history.*0\.2 misread"):
        run = pickle.loads(Path("settings/run.pickle").read_bytes())
    run = pickle.loads(pickle.dumps(run))
    assert run.history["loss"] == EXPECTED["settings"]["loss"]
    np.testing.assert_array_equal(run.model.host_vector(), minnet.load("settings").host_vector())
    with pytest.raises(DataError, match=r"0\.2 misread"):
        _ = run.recipe
