"""Predicting one row after another, where opening each as data would take most of the time."""

import threading
from typing import Any

import numpy as np

from minnet.data import Schema, Source


class LastRow(threading.local):
    """A source that reads a copy of the row, and so serves for the next one that is like it.

    All that opening a complete row of floats decides, it decides from the row's type and shape.
    """

    _row: Any = None
    _schema: Schema | None = None
    _source: Source

    def source(self, schema: Schema, x: Any) -> Source:
        plain = type(x) is np.ndarray and x.dtype.kind == "f" and schema.markers is None
        is_row = plain and x.shape == (1, *schema.input_shape) and x.ndim == 2
        if not (is_row and np.isfinite(x).all()):
            return schema.source(x, targets=False)
        if self._schema is not schema or self._row.dtype != x.dtype:
            self._row = x.copy()
            self._source, self._schema = schema.source(self._row, targets=False), schema
        self._row[...] = x
        return self._source
