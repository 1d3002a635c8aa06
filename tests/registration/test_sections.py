import pickle

import dask.array
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from sectioning import save, tissue

from bigcount import BigcountError
from bigcount.io.readers import png_jpeg
from bigcount.io.sources import open_volume
from bigcount.registration.sections import open_stack

GREY = tissue((48, 64))
COLOUR = np.dstack([GREY, GREY // 2, 255 - GREY])
PLANAR = np.moveaxis(COLOUR, 2, 0)


def whole(image):
    return image.open()(slice(0, image.shape[0]), slice(0, image.shape[1]))


def palette_png(path):
    image = Image.fromarray(GREY)
    image.putpalette([value for i in range(256) for value in (i, i // 2, 255 - i)])
    image.save(path, "PNG")


WRITERS = {
    "grey png": (lambda path: Image.fromarray(GREY).save(path, "PNG"), GREY[None]),
    "colour png": (lambda path: Image.fromarray(COLOUR).save(path, "PNG"), PLANAR),
    "opaque png": (lambda path: Image.fromarray(COLOUR).convert("RGBA").save(path, "PNG"), PLANAR),
    "cut-out png": (
        lambda path: Image.fromarray(np.dstack([GREY * (GREY != 240), np.uint8(255) * (GREY != 240)])).save(
            path, "PNG"
        ),
        np.where(GREY == 240, np.uint8(255), GREY)[None],
    ),
    "palette png": (palette_png, PLANAR),
    "one-bit png": (lambda path: Image.fromarray(GREY > 99).save(path, "PNG"), (GREY[None] > 99) * np.uint8(255)),
    "deep png": (lambda path: path.write_bytes(imagecodecs.png_encode(GREY * np.uint16(9))), GREY[None] * np.uint16(9)),
    "deep colour png": (
        lambda path: path.write_bytes(imagecodecs.png_encode(COLOUR * np.uint16(9))),
        PLANAR * np.uint16(9),
    ),
    "tiled tiff": (lambda path: tifffile.imwrite(path, COLOUR, tile=(16, 16), compression="zlib"), PLANAR),
    "big-endian tiff": (lambda path: tifffile.imwrite(path, GREY.astype(">f4")), GREY[None].astype("f4")),
    "two pages": (lambda path: tifffile.imwrite(path, PLANAR[:2]), PLANAR[:2]),
    "imagej channels": (lambda path: tifffile.imwrite(path, PLANAR, imagej=True), PLANAR),
    "palette tiff": (lambda path: (palette_png(path), Image.open(path).copy().save(path, "TIFF")), PLANAR),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_is_read_by_its_content(tmp_path, kind):
    write, expected = WRITERS[kind]
    write(tmp_path / "a.JPG")
    (tmp_path / "notes.csv").write_text("x,y")
    (tmp_path / "._a.JPG").write_bytes(b"\0\5\x16\7")
    (image,) = pickle.loads(pickle.dumps(open_stack(tmp_path).sections))
    np.testing.assert_array_equal(whole(image), expected, strict=True)
    means = expected.reshape(-1, 12, 4, 8, 8).mean(axis=(0, 2, 4))
    np.testing.assert_allclose(image.reduced((12, 8)).mean(axis=0), means, rtol=1e-5)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_is_turned_as_a_viewer_shows_it_and_shrinks_in_place(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(tissue((203, 269))).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as stored:
        shown = np.asarray(ImageOps.exif_transpose(stored))
    turned, plain = open_stack([tmp_path / "a.jpg", shown]).sections
    np.testing.assert_array_equal(whole(turned)[0], shown)
    assert np.abs(turned.reduced((10, 12)).mean(axis=0) - plain.reduced((10, 12)).mean(axis=0)).mean() < 0.5


def test_a_picture_is_an_array_that_only_registration_opens(tmp_path):
    path = save(tmp_path, {"1.png": COLOUR, "2.png": COLOUR}) / "1.png"
    array = png_jpeg.read_picture(path).levels[0].array
    np.testing.assert_array_equal(array[1, 5:9, 20:40], PLANAR[1, 5:9, 20:40], strict=True)
    assert list(array.files()) == [path]
    for source in (path, tmp_path):
        with pytest.raises(BigcountError):
            open_volume(source)


def test_averaging_goes_in_bands_and_leaves_out_what_is_not_finite(monkeypatch):
    monkeypatch.setattr("bigcount.registration.sections._VALUES_AT_ONCE", 300)
    pixels = GREY.astype(float)
    pixels[3, 4], pixels[20, 9] = np.nan, np.inf
    fine = np.nan_to_num(pixels, posinf=0).repeat(7, axis=0).repeat(100, axis=1)
    grey = open_stack([pixels]).sections[0].reduced((7, 100)).mean(axis=0)
    np.testing.assert_allclose(grey, fine.reshape(7, 48, 100, 64).mean(axis=(1, 3)), rtol=1e-5)


def test_a_pyramid_is_shrunk_from_a_coarser_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(GREY, subifds=1, tile=(16, 16))
        tiff.write(np.full((24, 32), 7, np.uint8), subfiletype=1, tile=(16, 16))
    (image,) = open_stack(tmp_path).sections
    np.testing.assert_allclose(image.reduced((6, 8)).mean(axis=0), 7)
    np.testing.assert_array_equal(image.reduced(GREY.shape).mean(axis=0), GREY)


def test_one_file_or_array_may_hold_the_stack(tmp_path):
    planes = np.stack([tissue((48, 64), seed) for seed in range(5)])
    metadata = {"axes": "ZYX", "unit": "um", "spacing": 20}
    tifffile.imwrite(tmp_path / "stack.tif", planes, imagej=True, resolution=(2, 2), metadata=metadata)
    for source in (planes, dask.array.from_array(planes, (2, 20, 20)), str(tmp_path / "stack.tif")):
        sections = open_stack(source).sections
        np.testing.assert_array_equal([whole(each)[0] for each in sections], planes)
        assert len({each.stamp for each in sections}) == 5
    assert sections[0].spacing_um == (20, 0.5, 0.5)


def test_pages_of_unequal_sizes_keep_their_order(tmp_path):
    pages = [GREY, GREY[:40], GREY[::-1], COLOUR]
    for pixels in pages:
        tifffile.imwrite(tmp_path / "stack.tif", pixels, append=True, metadata=None)
    for image, pixels in zip(open_stack(tmp_path / "stack.tif").sections, pages, strict=True):
        np.testing.assert_array_equal(whole(image), np.moveaxis(np.atleast_3d(pixels), 2, 0))


def test_a_stamp_follows_the_file(tmp_path):
    first, same = (open_stack(save(tmp_path, images)).sections[0].stamp for images in ({"a.png": GREY}, {}))
    assert first == same != open_stack(save(tmp_path, {"a.png": GREY[::-1]})).sections[0].stamp


def test_nameless_references_pair_by_order():
    stack = open_stack([GREY, None, GREY], np.stack([GREY, GREY]))
    assert [each and each.name for each in stack.references] == ["reference 0", None, "reference 1"]
    with pytest.raises(BigcountError, match="reference 0 to reference 3, cannot be paired with 2"):
        open_stack([GREY, None, GREY], [GREY] * 4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "3.png").write_bytes(b""), "3.png is not a PNG, JPEG or TIFF"),
        (lambda folder: (folder / "3.png").write_bytes(b"\x89PNG\r\n"), "Cannot read .*3.png"),
        (lambda folder: (folder / "3.png").symlink_to("gone"), "3.png does not exist"),
        (lambda folder: save(folder, {"3.bmp": GREY}), "3.bmp is not a PNG"),
        (lambda folder: save(folder, {"02.jpg": GREY}), "named as the same section"),
        (lambda folder: save(folder, {"3.png": GREY[:4]}), "3.png measures 4 × 64"),
        (lambda folder: save(folder, {"3.png": tissue((99, 99))}), "save the sections as tiled TIFF"),
        (lambda folder: tifffile.imwrite(folder / "3.tif", PLANAR, imagej=True, metadata={"axes": "ZYX"}), "planes"),
        (lambda folder: [path.unlink() for path in list(folder.iterdir())], "holds no PNG"),
    ],
)
def test_bad_files_are_refused(tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr(png_jpeg, "MOST_PIXELS", 5000)
    spoil(save(tmp_path, {"1.png": GREY, "2.png": GREY}))
    with pytest.raises(BigcountError, match=message):
        open_stack(tmp_path)
