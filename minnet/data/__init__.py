"""Data in every form, and how it is scaled and handed to the engine.

Imports point one way. First come datasets, their scaling, and the Schema that a model keeps of
them; then the readers, `tables` and then `images`; then what opens data of any kind: `convert`,
`splitting` and `matching`.
"""

from minnet.data.convert import as_dataset
from minnet.data.dataset import ClassCounts, Dataset
from minnet.data.fitting import fit_schema
from minnet.data.generated import synthetic
from minnet.data.images import Augment, read_images, read_photos, read_segmentation
from minnet.data.schema import Schema
from minnet.data.source import Source
from minnet.data.splitting import split
from minnet.data.subset import Subset
from minnet.data.tables import read_table
from minnet.data.text import read_text, sequences

__all__ = [
    "Augment",
    "ClassCounts",
    "Dataset",
    "Schema",
    "Source",
    "Subset",
    "as_dataset",
    "fit_schema",
    "read_images",
    "read_photos",
    "read_segmentation",
    "read_table",
    "read_text",
    "sequences",
    "split",
    "synthetic",
]
