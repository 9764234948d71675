"""Reading a stored run's files as they were read when it began, where today's defaults differ."""

from collections.abc import Mapping
from typing import Any

from minnet.data.dataset import Dataset
from minnet.data.images import Photos
from minnet.data.images.options import FIRST_DEFAULTS
from minnet.data.images.readers import as_recorded
from minnet.data.subset import Subset, whole_of
from minnet.data.tables.table import Table


def has_first_defaults(details: Mapping[str, Any], reader: str) -> bool:
    """Whether these are the `details()` of images that `reader` read as minnet 0.1 did."""
    same = all(details.get(name, value) == value for name, value in FIRST_DEFAULTS.items())
    return same and details.get("reader") == reader


def as_begun(parts: dict[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """`parts` are a run's training, validation and test data, and `stored` is its saved schema."""
    details = stored.get("details", {})
    wholes = {whole_of(part)[0] for part in parts.values() if isinstance(part, Dataset)}
    again = {data: as_recorded(data, details) for data in wholes if isinstance(data, Photos)}
    for table in (data for data in wholes if isinstance(data, Table)):
        again[table] = table.as_recorded(details, stored.get("classes"))

    def renewed(part: Any) -> Any:
        whole = again.get(whole_of(part)[0]) if isinstance(part, Dataset) else None
        if whole is None or not isinstance(part, Subset):
            return part if whole is None else whole
        return Subset(whole, part.indices) if len(whole) == len(part.whole) else part

    return {name: renewed(part) for name, part in parts.items()}
