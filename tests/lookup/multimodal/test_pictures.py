import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from lookup.errors import RequestError
from lookup.multimodal.pictures import MAX_PIXELS, decode, read_picture
from tests.support.vision import picture_bytes

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
RED = (200, 30, 40)
WHITE = (255, 255, 255)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def filled(mode, colour):
    return Image.new(mode, (6, 4), colour)


def palette():
    image = filled("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def png_claiming(width, height):
    data = picture_bytes(0)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


ORDINARY = {
    **{format: (saved(filled("RGB", RED), format), RED) for format in FORMATS},
    "transparent": (saved(filled("RGBA", (0, 0, 0, 0))), WHITE),
    "half transparent": (saved(filled("RGBA", (0, 0, 0, 128)), "WEBP", lossless=True), (127, 127, 127)),
    "transparent grey": (saved(filled("LA", (0, 0))), WHITE),
    "palette": (saved(palette()), RED),
    "transparent palette": (saved(palette(), "GIF", transparency=1), WHITE),
    "colour key": (saved(filled("RGB", RED), transparency=RED), WHITE),
    "CMYK": (saved(filled("RGB", RED).convert("CMYK"), "JPEG"), RED),
    "16 bits": (saved(filled("I;16", 0x8000)), (128, 128, 128)),
    "transparent 16 bits": (saved(filled("I;16", 300), transparency=300), WHITE),
    "grey": (saved(filled("L", 90), "JPEG"), (90, 90, 90)),
    "one bit": (saved(filled("1", 1)), WHITE),
    "animation": (saved(filled("RGB", RED), "GIF", save_all=True, append_images=[filled("RGB", WHITE)]), RED),
    "broken EXIF": (saved(filled("RGB", RED), exif=b"nonsense"), RED),
    "bytes after the end": (saved(filled("RGB", RED), "JPEG") + b"a phone's video", RED),
}


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_pictures_become_rgb(kind):
    data, colour = ORDINARY[kind]
    image = decode(read_picture(data, "part"))
    assert (image.mode, image.size) == ("RGB", (6, 4))
    assert image.getpixel((3, 2)) == pytest.approx(colour, abs=4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_turns_the_size_and_the_pixels(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(Image.open(io.BytesIO(picture_bytes(0))), format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        picture = read_picture(data, "part")
        assert (picture.width, picture.height) == upright.size
        assert np.array_equal(decode(picture), upright)


def test_a_phones_48_megapixels_are_let_in():
    picture = read_picture(saved(Image.new("L", (8064, 6048)), "JPEG"), "part")
    assert (picture.width, picture.height) == (8064, 6048)


@pytest.mark.parametrize("side", [8193, 10_000, 2**31 - 1])
def test_too_many_pixels_are_refused_from_the_header(monkeypatch, side):
    data = png_claiming(side, side)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("It was decoded."))
    with pytest.raises(RequestError, match=f"in part has .* the limit is {MAX_PIXELS:,}") as caught:
        read_picture(data, "part")
    assert caught.value.param == "part"


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.03, 0.5, 0.9])
def test_a_cut_file_is_refused_when_it_is_read(format, kept):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    data = saved(Image.fromarray(noise), format)
    with pytest.raises(RequestError, match="in part is damaged"):
        read_picture(data[: int(len(data) * kept)], "part")


def test_a_changed_byte_in_a_png_is_refused_when_it_is_read():
    data = bytearray(picture_bytes(0))
    data[-30] ^= 1
    with pytest.raises(RequestError, match="in part is damaged"):
        read_picture(bytes(data), "part")


@pytest.mark.parametrize(
    ("data", "fault"),
    [(b"", "is empty"), (b"%PDF-1.7", "is not a PNG"), (b"<svg/>", "is not a PNG"), (b"RIFF0000WAVE", "is not a PNG")],
)
def test_other_files_are_refused(data, fault):
    with pytest.raises(RequestError, match=f"in part {fault}"):
        read_picture(data, "part")


def test_pictures_of_one_size_have_different_digests():
    assert read_picture(picture_bytes(0), "part").digest != read_picture(picture_bytes(1), "part").digest
