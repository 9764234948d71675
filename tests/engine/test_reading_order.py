"""CONTRIBUTING.md's way through the source."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_name_is_defined_in_the_file_that_it_follows():
    page = (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    stops = re.findall(r"\]\((minnet/\S+\.py)\) \((`.*?`)\)", page)
    assert stops
    for path, names in stops:
        defined = re.findall(r"(?:def|class) (\w+)", (ROOT / path).read_text("utf-8"))
        assert set(re.findall(r"\w+", names)) <= set(defined), path
