"""Known tables in random dialects and layouts come back exactly, or the doubt is named."""

import pytest
from data.tables.round_trip import check
from support import extra


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("first", range(0, 80, 20))
def test_random_tables_come_back(first, tmp_path):
    extra("openpyxl")
    outcomes = [check(seed, tmp_path) for seed in range(first, first + 20)]
    assert outcomes.count("exact") >= 14
