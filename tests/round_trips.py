"""Writes a known image and mask in a random layout, and checks what minnet reads and writes.

    python tests/round_trips.py SECONDS [FIRST_SEED]

runs one seed after another, and prints those that fail. With rasterio installed, GDAL also writes
some of the images, and says where each written mask lies and where it has no data.
"""

import json
import logging
import sys
import tempfile
import time
import traceback
import warnings
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from minnet.data.images import read_like, read_segmentation, write_mask
from minnet.data.images.pairing import pair_files
from minnet.errors import DataError

UTM_KEYS = (34735, "H", 16, (1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1, 3072, 0, 1, 32633))
CONTROL = (0, 0, 0, 5e5, 4e6, 0, 9, 0, 0, 500020, 4e6, 0, 0, 9, 0, 5e5, 3999980, 0)
TAGS = {
    "scale": [(33550, "d", 3, (2, 2, 0)), (33922, "d", 6, CONTROL[:6]), UTM_KEYS],
    "control points": [(33922, "d", 18, CONTROL), UTM_KEYS],
    "matrix": [(34264, "d", 16, (2, 1, 0, 5e5, 1, -2, 0, 4e6, *[0] * 7, 1)), UTM_KEYS],
}
WORLD = "2\n0\n0\n-2\n500001\n3999999\n"
TRANSFORM = "<SRS>EPSG:32633</SRS><GeoTransform>5e5, 2, 0, 4e6, 0, -2</GeoTransform>"
STORED_AS = {  # by orientation
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: np.rot90(x),
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


class Case:
    """`said` collects the choices, to show with a failure."""

    def __init__(self, seed, folder, gdal=False):
        self.random, self.folder, self.gdal = np.random.default_rng(seed), folder, gdal
        self.said = {"seed": seed}
        self.size = tuple(self.random.integers(6, 50, 2).tolist())
        for name in ("images", "masks"):
            (folder / name).mkdir()

    def pick(self, what, *choices):
        self.said[what] = choices[self.random.integers(len(choices))]
        return self.said[what]

    def patches(self, kinds):
        """Every kind occurs, in patches of 2x2."""
        small = [-(-side // 2) for side in self.size]
        found = self.random.integers(kinds, size=small)
        found.flat[:kinds] = range(kinds)
        return found.repeat(2, 0).repeat(2, 1)[: self.size[0], : self.size[1]]

    def tiff(self, path, pixels, tags=(), then=None, **options):
        """pixels (height, width, bands). `then` is a mask of what is valid."""
        layout = self.pick("layout", {}, {"rowsperstrip": 3}, {"tile": (16, 32)})
        packing = self.pick("compression", None, "lzw", "zlib", "zstd", "packbits")
        predicts = packing in ("lzw", "zlib", "zstd") and pixels.dtype != bool
        options |= {"predictor": predicts and self.pick("predictor", False, True)}
        if pixels.shape[2] == 1:
            pixels = pixels[:, :, 0]
        elif (
            options.setdefault("planarconfig", self.pick("planes", "contig", "separate"))
            != "contig"
        ):
            pixels = np.moveaxis(pixels, 2, 0)
        order, big = self.pick("byte order", "<", ">"), self.pick("big", False, True)
        with tifffile.TiffWriter(path, byteorder=order, bigtiff=big) as file:
            file.write(
                pixels, compression=packing, extratags=tags, metadata=None, **layout, **options
            )
            if then is not None:
                file.write(then, subfiletype=4, photometric="mask", metadata=None, **layout)

    def write_image(self):
        """Returns its path, its pixels, and where it has no data."""
        random = self.random
        png = self.pick("png", False, False, True)
        dtype = np.dtype(self.pick("type", "u1", "u2", *[] if png else ["i2", "i4", "f4", "f8"]))
        bands = self.pick(
            "bands", *[1] if png and dtype != "u1" else [1, 3] if png else [1, 2, 3, 4, 6]
        )
        path = self.folder / "images" / ("a.png" if png else self.pick("name", "a.tif", "a.TIFF"))
        place = self.pick("position", None, "world", "aux", *[] if png else TAGS)
        ways = (
            [None, "aux", "msk"]
            + ["tag", "mask page"] * (not png)
            + ["nan", "vast"] * (dtype.kind == "f")
        )
        ways += ["alpha"] * bool(
            place and bands in (1, 3) and dtype.kind == "u" and (dtype == "u1" or not png)
        )
        way = self.pick("no data", *ways)
        pixels = random.integers(1, 250 if dtype == "u1" else 30_000, (*self.size, bands)).astype(
            dtype
        )
        gaps = (self.patches(4) == 3) & (way is not None)
        gaps[:2] = False
        marks = {"u": [0, 2 ** (8 * dtype.itemsize) - 1], "i": [0, -9999], "f": [0, -9999.9, 1e20]}
        mark = self.pick("mark", *marks[dtype.kind])
        stored, tags, options, auxiliary = pixels.copy(), list(TAGS.get(place, ())), {}, ""
        options["photometric"] = (
            "rgb" if bands == 3 else self.pick("grey", "minisblack", "miniswhite")
        )
        if way in ("tag", "aux", "nan", "vast"):
            stored[gaps] = (
                np.finfo(dtype).min if way == "vast" else np.nan if way == "nan" else mark
            )
        if way == "tag" or way == "vast":
            tags.append((42113, "s", 0, str(mark) if way == "tag" else f"{np.finfo(dtype).min:g}"))
        elif way == "aux":
            band = '<PAMRasterBand band="{}"><NoDataValue>{}</NoDataValue></PAMRasterBand>'
            auxiliary = "".join(band.format(at + 1, mark) for at in range(bands))
        elif way == "alpha":
            stored = np.dstack([stored, ~gaps * np.iinfo(dtype).max]).astype(dtype)
            options["extrasamples"] = ["unassalpha"]
        turn = STORED_AS.get(
            1 if place or png else self.pick("orientation", *range(1, 9)), np.asarray
        )
        tags += [(274, "H", 1, self.said["orientation"])] if turn is not np.asarray else []
        if way == "msk":
            tifffile.imwrite(f"{path}.msk", turn(~gaps * np.uint8(255)))
        if png:
            Image.fromarray(stored[:, :, 0] if stored.shape[2] == 1 else stored).save(path)
        elif (
            self.gdal
            and place == "scale"
            and way in (None, "tag", "mask page")
            and self.pick("GDAL", 0, 1)
        ):
            self.by_gdal(
                path, stored, mark if way == "tag" else None, ~gaps if way == "mask page" else None
            )
        else:
            self.tiff(
                path, turn(stored), tags, turn(~gaps) if way == "mask page" else None, **options
            )
        if place == "world":
            usual = ".pgw" if png else ".tfw"
            path.with_suffix(self.pick("world", usual, usual.upper(), ".wld")).write_text(WORLD)
            path.with_suffix(".prj").write_text('PROJCS["UTM 33N"]')
        if auxiliary := TRANSFORM * (place == "aux") + auxiliary:
            Path(f"{path}.aux.xml").write_text(f"<PAMDataset>{auxiliary}</PAMDataset>")
        return path, pixels, gaps

    def by_gdal(self, path, pixels, mark, valid):
        import rasterio

        options = self.pick("driver", {"driver": "COG"}, {"driver": "GTiff", "sparse_ok": True})
        options |= {"crs": "EPSG:32633", "transform": rasterio.Affine(2, 0, 5e5, 0, -2, 4e6)}
        options |= {"dtype": pixels.dtype, "nodata": mark, "count": pixels.shape[2]}
        with rasterio.open(path, "w", height=self.size[0], width=self.size[1], **options) as file:
            file.write(np.moveaxis(pixels, 2, 0))
            if valid is not None:
                file.write_mask(valid)
            if options["driver"] == "GTiff" and self.pick("overviews", False, True):
                file.build_overviews([2])

    def write_mask(self):
        """Returns each pixel's label, None where void; and the cause for which it is refused."""
        indices, folder = self.patches(3), self.folder / "masks"
        form = self.pick(
            "mask", "grey", "palette", "colour", "npy", "tiff", "COCO", "CVAT", "YOLO", "JPEG"
        )
        values = np.array(self.pick("values", [0, 1, 2], [0, 3, 7], [1, 2, 9]), np.uint8)
        labels = values.astype(object)[indices]
        colors = np.array([(0, 0, 0), (200, 0, 0), (0, 90, 250)], np.uint8)
        stem = self.pick("mask name", "a", "a_mask", "label_a")
        if form in ("grey", "palette", "JPEG"):
            picture = Image.fromarray(values[indices])
            if form == "palette":
                picture.putpalette(self.random.permutation(768).astype(np.uint8).tobytes())
            picture.save(folder / (stem + (".jpg" if form == "JPEG" else ".png")))
            return labels, "is a JPEG" * (form == "JPEG")
        if form == "colour":
            Image.fromarray(colors[indices]).save(folder / f"{stem}.png")
            labels = np.array(["#" + bytes(color).hex() for color in colors], object)[indices]
        elif form == "npy":
            np.save(
                folder / f"{stem}.npy", values[indices].astype(self.pick("array", "u1", "i8", "f4"))
            )
        elif form == "tiff":
            dtype, mark = self.pick("void", ("u1", 15), ("u2", 65535), ("i2", -99), ("f4", np.nan))
            void = self.patches(5) == 4
            void[:2] = False
            stored = np.where(void, mark, values.astype(dtype)[indices]).astype(dtype)
            grey = self.pick("mask grey", "minisblack", "miniswhite")
            tags = [(42113, "s", 0, str(mark))]
            self.tiff(folder / f"{stem}.tif", stored[:, :, None], tags, photometric=grey)
            labels[void] = None
        else:
            labels = np.array(["background", "ash", "élm"], object)[indices]
            getattr(self, form.lower())(folder, {"ash": indices == 1, "élm": indices == 2})
        return labels, ""

    def coco(self, folder, objects):
        ids = self.pick("ids", (1, 2), (0, 1), (90, 7), (1000, 2000))
        items = []
        for number, pixels in zip(ids, objects.values(), strict=True):
            outline = [outline_of(pixels).ravel().tolist()]
            runs = {"size": self.size, "counts": run_lengths(pixels.T)}
            items.append({"category_id": number, "segmentation": self.pick("as", outline, runs)})
        del self.said["as"]
        name = self.pick("file_name", "", "images/", "C:\\data\\") + self.image.name
        document = {
            "images": [{"id": 5, "file_name": name, "height": self.size[0], "width": self.size[1]}],
            "annotations": [item | {"image_id": 5} for item in items],
            "categories": [{"id": at, "name": one} for at, one in zip(ids, objects, strict=True)],
        }
        text = json.dumps(document, ensure_ascii=False)
        (folder / "instances.json").write_text(text, self.pick("text", "utf-8", "utf-8-sig"))

    def cvat(self, folder, objects):
        sides = 'height="{}" width="{}"'.format(*self.size)
        mask = '<mask label="{}" left="0" top="0" ' + sides + ' rle="{}"/>'
        masks = "".join(mask.format(key, str(run_lengths(at))[1:-1]) for key, at in objects.items())
        image = f'<image name="{self.image.name}" {sides}>{masks}</image>'
        (folder / "annotations.xml").write_text(f"<annotations>{image}</annotations>", "utf-8")

    def yolo(self, folder, objects):
        shares = (outline_of(pixels) / self.size[::-1] for pixels in objects.values())
        lines = [
            f"{at} " + " ".join(map("{:.6f}".format, one.flat)) for at, one in enumerate(shares)
        ]
        (folder / "a.txt").write_text("\n".join(lines))
        listed = self.pick(
            "names", ("masks/classes.txt", "ash\nélm"), ("data.yaml", "names: [ash, élm]")
        )
        (self.folder / listed[0]).write_text(listed[1], "utf-8")

    def check(self):
        self.image, pixels, gaps = self.write_image()
        labels, refusal = self.write_mask()
        folders = self.folder / "images", self.folder / "masks"
        try:
            data = read_segmentation(*folders)
        except DataError as error:
            assert refusal and refusal in str(error), error
            return
        assert not refusal
        labels[gaps] = None
        expected = np.where(gaps[:, :, None], np.nan, pixels)
        rows, columns = (
            slice(*sorted(self.random.integers(0, side + 1, 2).tolist())) for side in self.size
        )
        for one in (data, read_like(json.loads(json.dumps(data.details())), *folders)):
            named = np.array([*one.classes, None], object)
            np.testing.assert_array_equal(one[0][0], expected)
            np.testing.assert_array_equal(named[one[0][1]], labels)
            np.testing.assert_array_equal(
                one.open(0).pixels(rows, columns), expected[rows, columns]
            )
            np.testing.assert_array_equal(
                named[one.open(0).target(rows, columns)], labels[rows, columns]
            )
            assert one.class_counts().counts.tolist() == [(labels == c).sum() for c in one.classes]
        self.check_resized(folders, expected)
        self.check_written(data, gaps)

    def check_resized(self, folders, expected):
        """Resizing brings no mark of no data into the pixels, and the counts stay true."""
        data = read_segmentation(*folders, size=self.pick("size", (5, 7), (60, 64)))
        x, y = data[0]
        assert (
            np.nanmin(expected) - 0.1 <= np.nanmin(x) <= np.nanmax(x) <= np.nanmax(expected) + 0.1
        )
        assert (y[np.isnan(x).all(axis=2)] == -1).all()
        counts = np.bincount(y[y >= 0], minlength=len(data.classes))
        np.testing.assert_array_equal(data.class_counts().counts, counts)

    def check_written(self, data, gaps):
        out = self.folder / "out" / ("b.png" if self.said["png"] else "b.tif")
        write_mask(out, np.zeros((3, 4), int), data.classes, data.details(), photo=self.image)
        with Image.open(out) as written:
            declared = (
                written.info.get("transparency") if self.said["png"] else written.tag_v2.get(42113)
            )
            np.testing.assert_array_equal(np.asarray(written) == int(declared or -1), gaps)
            for code, _, _, values in (
                () if self.said.get("GDAL") else TAGS.get(self.said["position"], ())
            ):
                assert written.tag_v2[code] == values
        if self.said["position"] == "world":
            assert out.with_suffix(".pgw" if self.said["png"] else ".tfw").read_text() == WORLD
            assert out.with_suffix(".prj").read_text() == 'PROJCS["UTM 33N"]'
        if self.said["position"] == "aux":
            assert Path(f"{out}.aux.xml").read_text() == f"<PAMDataset>{TRANSFORM}</PAMDataset>"
        if self.gdal:
            (place, _), (written_place, valid) = map(as_gdal_sees, (self.image, out))
            assert place == written_place and (place[0].is_identity and not place[2]) == (
                not self.said["position"]
            )
            np.testing.assert_array_equal(valid == 0, gaps)

    def check_pairing(self):
        """Files in a random naming scheme pair up, and one that is removed is missed."""
        numbers = self.random.choice(120, self.pick("files", 1, 2, 5, 30), replace=False)
        key = self.pick("key", "{}", "{:04}", "tile_{}_3", "site {}/img-{}", "p{}_jpg.rf.9f3a{}c")
        image = self.pick("images", "{}.jpg", "{}.png", "{}_sat.tif", "{}_leftImg8bit.png")
        mask = self.pick("masks", "{}.png", "{}_mask.png", "{}-gt.tif", "{}_gtFine_labelIds.png")
        shared = self.pick("shared", False, len(mask) > 6 or image == "{}.jpg")
        folders = self.folder / "x", self.folder / ("x" if shared else "y")
        keys = [key.format(number, number) for number in numbers]
        expected = [(folders[0] / image.format(k), folders[1] / mask.format(k)) for k in keys]
        for path in np.ravel(expected):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        pairs = pair_files(*folders, None, False)
        assert set(zip(pairs.images, pairs.masks, strict=True)) == set(expected)
        if len(keys) > 2:
            expected.pop()[self.pick("removed", 0, 1)].unlink()
            pairs = pair_files(*folders, None, True)
            assert set(zip(pairs.images, pairs.masks, strict=True)) == set(expected)


def run_lengths(pixels):
    """Of 0 and 1 in turn, row by row."""
    return [0] * int(pixels.flat[0]) + [len(list(run)) for _, run in groupby(pixels.flat)]


def outline_of(pixels):
    """One polygon, which goes out from the left edge around each pixel in turn."""
    around = [(0, 0), (0, 0), (0, 1), (1, 1), (1, 0), (0, 0)]
    points = np.argwhere(pixels)[:, None, ::-1] + around
    points[:, [0, -1], 0] = 0
    return points.reshape(-1, 2)


def as_gdal_sees(path):
    import rasterio

    with rasterio.open(path) as file:
        points = [(point.row, point.col, point.x, point.y) for point in file.gcps[0]]
        return (file.transform, file.crs, points, file.gcps[1]), file.read_masks(1)


def check(seed, gdal=False):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        case = Case(seed, Path(folder), gdal)
        try:
            case.check()
            case.check_pairing()
        except Exception as error:
            error.add_note(f"{case.size} {case.said}")
            raise


if __name__ == "__main__":
    logging.getLogger("minnet").setLevel("WARNING")
    end, first = time.monotonic() + float(sys.argv[1]), int([*sys.argv, 0][2])
    failed = 0
    for seed in count(first):
        try:
            check(seed, gdal=find_spec("rasterio") is not None)
        except Exception:
            failed += 1
            print(f"FAILED {seed}", traceback.format_exc(limit=-2), flush=True)
        if (over := time.monotonic() > end) or seed % 200 == 199:
            print(f"seeds {first} to {seed}: {failed} failed", flush=True)
        if over:
            sys.exit(failed > 0)
