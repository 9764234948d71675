import pytest

from minnet.data.images import read_segmentation
from minnet.data.images.pairing import pair_files
from minnet.errors import DataError

KEYS = ["1", "10", "1_2"]


def touch(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize("masks", ["images", "masks", "images/masks"])
@pytest.mark.parametrize("removed", KEYS)
def test_files_are_paired_by_name_and_an_orphan_is_named(masks, removed, save, tmp_path):
    for value, key in enumerate(KEYS):
        save(f"images/{key}.png", [[value]])
        save(f"{masks}/{key}_L.png", [[value]])
    folders = tmp_path / "images", tmp_path / masks
    samples = [(x.item(), y.item()) for x, y in read_segmentation(*folders)]
    assert samples == [(0, 0), (1, 1), (2, 2)]
    (tmp_path / masks / f"{removed}_L.png").unlink()
    with pytest.raises(DataError, match=rf"no mask in \S+ for {removed}\.png\. "):
        read_segmentation(*folders)
    assert len(read_segmentation(*folders, skip_unpaired=True)) == 2


@pytest.mark.parametrize("count", [1, 3, 230])
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("x/{}.jpg", "y/{}.png"),
        ("x/{}_training.tif", "y/{}_manual1.gif"),
        ("x/img{}.png", "y/mask{}.png"),
        ("x/ulm/u_{}_leftImg8bit.png", "y/ulm/u_{}_gtFine_labelIds.png"),
        ("x/{}.jpg", "y/{}.jpg.png"),
        ("x/reef{}.png", "y/Label_{0}1_reef{0}.png"),
        ("x/{}.png", "y/Label_{0}1_{0}.png"),
        ("x/{}.png", "x/{}.json"),
        ("x/{}.jpg", "x/{}.png"),
        ("x/{}_sat.jpg", "x/{}_mask.png"),
        ("x/image_{}.png", "x/label_{}.png"),
        ("x/scan_{}.png", "x/scan_{}-outline.png"),
    ],
)
def test_usual_naming_schemes(image, mask, count, tmp_path):
    expected = {(tmp_path / image.format(n), tmp_path / mask.format(n)) for n in range(count)}
    touch(tmp_path, [path for pair in expected for path in pair])
    pairs = pair_files(tmp_path / image[0], tmp_path / mask[0], None, False)
    assert set(zip(pairs.images, pairs.masks, strict=True)) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("x/a.png y/a.png y/b.png", r"no image in \S+ for b\.png"),
        ("x/a_1.png x/b_1.png y/a_2.png y/b_2.png", "Name each mask after its image"),
        ("x/cat.png y/dog.png", "Name each mask after its image"),
        ("x/a.png x/a.jpg y/a.png", r"a\.jpg and a\.png .* same name"),
        ("x/a.png x/b.png", "cannot tell the masks from the images"),
        ("x/a.png y/a_color.png y/a_ids.png", "mask_suffix="),
    ],
)
def test_what_cannot_be_paired_is_explained(names, message, tmp_path):
    touch(tmp_path, names.split())
    with pytest.raises(DataError, match=message):
        pair_files(tmp_path / "x", tmp_path / ("y" if "y/" in names else "x"), None, False)


def test_a_suffix_chooses_among_kinds_of_mask(tmp_path):
    touch(tmp_path, ["x/a_left.png", "y/a_color.png", "y/a_ids.png"])
    assert pair_files(tmp_path / "x", tmp_path / "y", "_ids", False).masks[0].name == "a_ids.png"


@pytest.mark.parametrize("masks", "xy")
def test_a_suffix_may_be_a_number(masks, tmp_path):
    touch(tmp_path, ["x/a.png", f"{masks}/a_2.png", "y/a_1.png"])
    assert pair_files(tmp_path / "x", tmp_path / masks, "_2", False).masks[0].name == "a_2.png"
