import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import tifffile

from minnet.data.images import read_segmentation
from minnet.data.windows import Size

# The rise of the process's high-water mark while one sample is read, as Linux reports it.
MEASURE = """
import pickle, re, sys
import PIL.Image

def status(name):
    return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024

PIL.Image.init()
data = pickle.load(sys.stdin.buffer)
before = status("VmRSS")
data[0]
print(status("VmHWM") - before)
"""


@pytest.mark.parametrize("kind", ["jpg", "webp", "deep", "tif"])
def test_outside_bounds_what_decoding_takes(kind, save, raw_png, tmp_path):
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    ramp = np.indices((1000, 1200)).sum(0)
    colors = np.dstack([ramp, ramp // 2, ramp // 3])
    if kind == "deep":
        raw_png("images/a.png", colors)
    elif kind == "tif":
        (tmp_path / "images").mkdir()
        tifffile.imwrite(tmp_path / "images/a.tif", colors.astype(np.uint8), compression="lzw")
    else:
        save(f"images/a.{kind}", colors, progressive=True, subsampling=0, method=0)
    save("masks/a.png", colors // 500, compress_level=1)
    size = None if kind == "deep" else 64
    data = read_segmentation(tmp_path / "images", tmp_path / "masks", size=size)
    command = [sys.executable, "-c", MEASURE]
    rise = int(subprocess.check_output(command, input=pickle.dumps(data)))
    assert data.outside()["image decoder"] / 8 < rise <= data.outside()["image decoder"]


def test_a_pair_of_files_costs_under_200_bytes(pairs):
    images, masks = pairs(np.arange(11).repeat(2)[None].repeat(2, 0))
    for folder in (images, masks):
        content = (folder / "0.png").read_bytes()
        for index in range(499):
            (folder / f"0016E5_{index:05}.png").write_bytes(content)
    tracemalloc.start()
    data = read_segmentation(images, masks)
    declared, pickled = data.outside()["file list"], len(pickle.dumps(data))
    with_data = tracemalloc.get_traced_memory()[0]
    del data
    held = with_data - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert declared <= held < 1.2 * declared
    assert max(held, pickled) < 200 * 500


def test_a_large_picture_is_decoded_once_for_all_its_crops(pairs):
    mask = np.indices((1100, 1000)).sum(0) // 700
    images, masks = pairs(mask, compress_level=1)
    data, crop = read_segmentation(images, masks), (slice(690, 710), slice(0, 30))
    first = data.open(0)
    expected = first.pixels(*crop), first.target(*crop)
    assert len(pickle.dumps(data)) < 10_000
    for folder in (images, masks):
        (folder / "0.png").unlink()
    np.testing.assert_array_equal(data.open(0).pixels(*crop), expected[0])
    np.testing.assert_array_equal(data.open(0).target(*crop), mask[crop])
    cropped, banded = (data.outside(Size(1, width)) for width in (30, 1000))
    assert cropped["image decoder"] - banded["image decoder"] > 4.9 * mask.size
