"""Images and masks: reading them from folders, varying them, and writing predictions.

`readers` takes three steps. It finds the files (`files`, `pairing`, `labels`). It detects how to
read them (`detecting`; for masks `census` and `legend`), which settles the `options`. The
`datasets` then obey those: `opening` gives each file as a `raster`, and `converting` and
`maskfiles` make a sample of that.
"""

from minnet.data.images.augment import Augment
from minnet.data.images.census import MAX_MASK_CLASSES
from minnet.data.images.colors import class_colors
from minnet.data.images.datasets import Photos, Segmentation
from minnet.data.images.files import find_photos
from minnet.data.images.opening import photo_size
from minnet.data.images.raster import MAX_PIXELS
from minnet.data.images.readers import read_images, read_like, read_photos, read_segmentation
from minnet.data.images.writers import write_mask, write_overlay

__all__ = [
    "MAX_MASK_CLASSES",
    "MAX_PIXELS",
    "Augment",
    "Photos",
    "Segmentation",
    "class_colors",
    "find_photos",
    "photo_size",
    "read_images",
    "read_like",
    "read_photos",
    "read_segmentation",
    "write_mask",
    "write_overlay",
]
