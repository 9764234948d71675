"""Tables that 0.2 pickled, each beside what it held, from files that are read otherwise today."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import extra

from minnet.errors import DataError

TABLES = Path(__file__).parent / "release2" / "tables"
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the pickles hold POSIX paths")


@pytest.mark.parametrize("name", sorted(path.name for path in TABLES.glob("*.pickle")))
def test_a_pickled_table_opens_as_it_was_read(name, monkeypatch):
    if "xlsx" in name:
        extra("openpyxl")
    monkeypatch.chdir(TABLES)
    table, names, samples, classes = pickle.loads(Path(name).read_bytes())
    for opened in (table, pickle.loads(pickle.dumps(table))):
        assert (opened.input_names, opened.classes) == (names, classes)
        np.testing.assert_array_equal([x for x, _ in opened], samples)


def test_a_pickled_table_whose_file_has_changed_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TABLES, tmp_path / "tables"))
    Path("subtotals.csv").write_text(Path("subtotals.csv").read_text().replace("1.5", "1.75"))
    with pytest.raises(DataError, match="has changed"):
        pickle.loads(Path("subtotals.csv.pickle").read_bytes())
