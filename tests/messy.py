"""Generate a source directory with unusual formats, unusual names, invalid files and links."""

import io
import os
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

SCENE_SIZE = (288, 192)
UNUSUAL_NAMES = [
    *("UPPER.JPG", "Mixed.JpEg", "_DSC0001.JPG", "_dir/inside.jpg", ".hidden.jpg"),
    *("really a jpeg.png", "no extension", "photo.dat", "photo.txt", "dir.jpg/inside.jpg"),
    *("a/same.jpg", "b/same.jpg", "with space.jpg", "100%20sure.jpg", "#1.jpg", "12:30.jpg"),
    *("copy [1].jpg", "Photos [2020]/*?.jpg", 'it\'s "quoted".jpg', "two\nlines.jpg"),
    *("back\\xffslash.jpg", "=1+1.jpg", "<img src=x>.jpg", "[bold]\x1b[31m.jpg", "-k.jpg"),
    *("café.jpg", "東京/写真.jpg", "🏖.jpg", "latin \udce9\udcff.jpg", "\udcfe dir/in.jpg"),
]
SYSTEM_FILES = [
    *(".DS_Store", "names/._UPPER.JPG", "Thumbs.db", "@eaDir/a.jpg/SYNOPHOTO_THUMB_M.jpg"),
    *(".Trash-1000/files/old.jpg", "$RECYCLE.BIN/$R1.jpg", "__MACOSX/._a.jpg", ".thumbnails/a.png"),
]

# Colorants under D50, as rows of X, Y, Z, and the gamma.
ADOBE_RGB = ([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]], 2.2)
PROPHOTO = ([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0.0, 0.0, 0.8249]], 1.8)
SRGB_TO_XYZ = [[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]]


class ExpectedEntry(NamedTuple):
    """The expected indexing result for one directory entry."""

    status: str  # "indexed", "skipped" or "ignored"
    reference_path: str | None = None  # an sRGB PNG of the same image, unique to this entry
    reason: str | None = None  # a substring of the decoder's skip reason
    link_target: str | None = None  # for a symlink: its target, relative to the root


def generate_scene(seed, size=SCENE_SIZE):
    """Return an image that is distinct for each `seed`: a colour gradient, stripes and polygons."""
    rng = np.random.default_rng(seed)
    gradient = (rng.uniform(40, 215, 3) + rng.normal(0, 35, (3, 4, 3))).astype(np.float32)
    pixels = cv2.resize(gradient, size, interpolation=cv2.INTER_CUBIC)
    y, x = np.mgrid[: size[1], : size[0]] / size[0]
    angle, frequency = rng.uniform(0, np.pi), rng.uniform(30, 130)
    pixels += (
        rng.uniform(4, 20) * np.sin(frequency * (x * np.cos(angle) + y * np.sin(angle)))[..., None]
    )
    for _ in range(rng.integers(4, 12)):
        corners = (rng.random(2) + rng.normal(0, 0.13, (4, 2))) * size
        cv2.fillConvexPoly(pixels, corners.astype(np.int32), rng.uniform(10, 245, 3).tolist())
    return Image.fromarray(cv2.GaussianBlur(pixels, (0, 0), 1).clip(0, 255).astype(np.uint8))


def encode_image(image, image_format="PNG", **options):
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    file = io.BytesIO()
    if image_format == "HEIF":
        import pillow_heif

        encoder_options = {"preset": "ultrafast"}
        pillow_heif.from_pillow(image).save(file, quality=90, enc_params=encoder_options, **options)
    else:
        defaults = {"quality": 95} if image_format in ("JPEG", "MPO", "WEBP", "AVIF") else {}
        image.save(file, image_format, **defaults | {"speed": 10} | options)
    return file.getvalue()


def encode_exif(**tags):
    exif = Image.Exif()
    exif.update({Tag[name]: value for name, value in tags.items()})
    return exif.tobytes()


def invert_orientation(image, orientation):
    """Return the stored pixels that EXIF `orientation` displays as `image`, per the standard."""
    pixels = np.asarray(image)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return Image.fromarray(pixels.swapaxes(0, 1) if orientation > 4 else pixels)


def make_icc_profile(colorants, gamma):
    """Return a version 2 display profile: RGB, or grey if `colorants` is None."""

    def pack_xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(v * 65536) for v in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IHH", 1, round(gamma * 256), 0)
    tags = {b"wtpt": pack_xyz([0.9642, 1, 0.8249])}
    if colorants is None:
        tags[b"kTRC"] = curve
    else:
        for channel, column in zip((b"r", b"g", b"b"), np.transpose(colorants), strict=True):
            tags |= {channel + b"XYZ": pack_xyz(column), channel + b"TRC": curve}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, value in tags.items():
        table += name + struct.pack(">II", start + len(body), len(value))
        body += value
    colour_space = b"RGB " if colorants else b"GRAY"
    header = struct.pack(">I4xI", start + len(body), 0x02100000) + b"mntr" + colour_space + b"XYZ "
    header = (header.ljust(36, b"\0") + b"acsp").ljust(68, b"\0") + tags[b"wtpt"][8:]
    return header.ljust(128, b"\0") + table + body


def encode_with_profile(image, colorants, gamma, image_format):
    """Encode the sRGB `image` in the colour space of `colorants` and `gamma`, with its profile."""
    values = np.asarray(image) / 255
    light = np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    if colorants:
        light = light @ np.linalg.solve(colorants, SRGB_TO_XYZ).T
    pixels = np.rint(255 * light.clip(0, 1) ** (1 / gamma)).astype(np.uint8)
    return encode_image(pixels, image_format, icc_profile=make_icc_profile(colorants, gamma))


def make_blank_png(width, height):
    """Return a valid 1-bit PNG of `width` × `height`, which compresses to a few kilobytes."""

    def pack_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIB4x", width, height, 1)
    pixel_data = b"IDAT" + zlib.compress(bytes(height * (1 + (width + 7) // 8)), 1)
    return b"\x89PNG\r\n\x1a\n" + pack_chunk(header) + pack_chunk(pixel_data) + pack_chunk(b"IEND")


def patch_jpeg_size(jpeg, width, height):
    """Return `jpeg` with `width` and `height` in its frame header."""
    offset = 5 + max(jpeg.find(b"\xff\xc0\0\x11"), jpeg.find(b"\xff\xc2\0\x11"))
    return jpeg[:offset] + struct.pack(">HH", height, width) + jpeg[offset + 4 :]


def make_huge_jpeg(image, width, height):
    """Encode `image` at `width` × `height`, multiples of 16, in strips to limit memory use."""
    column = image.resize((image.width, height // 16))
    scans = []
    for row in range(column.height):
        strip = column.crop((0, row, column.width, row + 1)).resize((width, 16), Image.NEAREST)
        data = encode_image(strip, "JPEG", quality=75, restart_marker_rows=1)
        start = data.index(b"\xff\xda") + 14
        scans += [data[start:-2], bytes([0xFF, 0xD0 + row % 8])]
    return patch_jpeg_size(data[:start], width, height) + b"".join(scans[:-1]) + b"\xff\xd9"


def _add_alpha(image):
    """Return `image` with a transparent and a translucent region, and its composite on white."""
    alpha = np.full((image.height, image.width), 255, np.uint8)
    alpha[:, :60], alpha[-40:, 60:] = 0, 128
    with_alpha = np.dstack([image, alpha])
    opacity = alpha[..., None] / 255
    expected = np.rint(with_alpha[..., :-1] * opacity + 255 * (1 - opacity)).astype(np.uint8)
    return Image.fromarray(with_alpha), Image.fromarray(expected.squeeze())


def _generate_variants(scenes):
    """Yield the name, expected image and bytes of a file in each supported format variant."""

    def make_multiframe_options():
        return {"save_all": True, "append_images": [next(scenes)]}

    for name, image_format, options in [
        ("progressive.jpg", "JPEG", {"progressive": True}),
        ("multi-picture.jpg", "MPO", make_multiframe_options()),
        ("broken exif.jpg", "JPEG", {"exif": b"Exif\0\0II*\0\x08\0\0\0\xff\xff" + b"\x12" * 30}),
        ("broken profile.jpg", "JPEG", {"icc_profile": b"not a profile" * 20}),
        ("animated.png", "PNG", make_multiframe_options()),
        ("lossy.webp", "WEBP", {}),
        ("photo.avif", "AVIF", {}),
        ("photo.heic", "HEIF", {}),
        ("pages.tiff", "TIFF", {"compression": "tiff_lzw", **make_multiframe_options()}),
        ("photo.bmp", "BMP", {}),
    ]:
        yield name, (image := next(scenes)), encode_image(image, image_format, **options)
    yield "cmyk.jpg", (image := next(scenes)), encode_image(image.convert("CMYK"), "JPEG")
    for name, image_format, options in [
        ("palette.png", "PNG", {}),
        ("animated.gif", "GIF", make_multiframe_options()),
    ]:
        image = next(scenes).quantize()
        yield name, image.convert("RGB"), encode_image(image, image_format, **options)
    for extension in (".png", ".tif"):
        samples = np.asarray(image := next(scenes))[..., ::-1].astype(np.uint16) * 257
        yield f"16-bit{extension}", image, cv2.imencode(extension, samples)[1].tobytes()

    for name, image_format, dtype, white in [
        ("grey.jpg", "JPEG", "u1", 255),
        ("grey 16-bit.png", "PNG", "u2", 65535),
        ("grey 16-bit.tif", "TIFF", ">u2", 65535),
        ("grey 12-bit.tif", "TIFF", "u2", 4095),
        ("grey float.tif", "TIFF", "f4", 1),
        ("grey float 255.tif", "TIFF", "f4", 255),
    ]:
        image = ImageOps.autocontrast(next(scenes).convert("L"))
        samples = (np.asarray(image) * (white / 255)).astype(dtype)
        yield name, image, encode_image(samples, image_format)

    for name, mode, image_format in [
        ("alpha.png", "RGB", "PNG"),
        ("grey alpha.png", "L", "PNG"),
        ("alpha.webp", "RGB", "WEBP"),
    ]:
        with_alpha, expected = _add_alpha(next(scenes).convert(mode))
        yield name, expected, encode_image(with_alpha, image_format)
    image = next(scenes).quantize(255)
    image.paste(0, (0, 0, 90, 90))
    expected = np.where(np.asarray(image)[..., None] == 0, np.uint8(255), image.convert("RGB"))
    yield "colour key.gif", Image.fromarray(expected), encode_image(image, "GIF", transparency=0)

    cases = [(orientation, "JPEG") for orientation in range(1, 9)]
    cases += [(6, image_format) for image_format in ("PNG", "WEBP", "AVIF", "HEIF", "TIFF")]
    for orientation, image_format in cases:
        image, exif = next(scenes), encode_exif(Orientation=orientation)
        data = encode_image(invert_orientation(image, orientation), image_format, exif=exif)
        yield f"orientation {orientation}.{image_format.lower()}", image, data

    yield "adobe rgb.jpg", (image := next(scenes)), encode_with_profile(image, *ADOBE_RGB, "JPEG")
    yield "prophoto.png", (image := next(scenes)), encode_with_profile(image, *PROPHOTO, "PNG")
    image = next(scenes).convert("L")
    yield "grey profile.png", image, encode_with_profile(image, None, 1.4, "PNG")


def _generate_unreadable_files(image):
    """Yield the name, a substring of the skip reason, and the bytes of each unreadable file."""
    yield "empty.jpg", "empty", b""
    yield "web page.jpg", "not an image", b"<!DOCTYPE html><title>404</title>"
    for image_format in ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"):
        data = encode_image(image, image_format)
        yield f"truncated.{image_format.lower()}", "truncated", data[: len(data) * 2 // 3]
    noise = np.random.default_rng(0).bytes(3000)
    yield "corrupt.jpg", "corrupt", b"\xff\xd8\xff\x01" + noise
    for image_format, options in [("PNG", {}), ("TIFF", {"compression": "tiff_lzw"})]:
        data = encode_image(image, image_format, **options)
        yield f"corrupt.{image_format.lower()}", "corrupt", data[:200] + noise + data[3200:]

    nef = encode_image(image, "TIFF", tiffinfo={Tag.NewSubfileType: 1, Tag.Make: "NIKON"})
    yield "DSC_0002.NEF", "camera RAW", nef
    yield "renamed nef.tif", "camera RAW", nef
    dng = encode_image(image, "TIFF", tiffinfo={Tag.DNGVersion: b"\1\4\0\0"})
    yield "renamed dng.jpg", "camera RAW", dng
    yield "IMG_0003.CR2", "camera RAW", b"II*\0\x10\0\0\0CR\2\0" + noise
    yield "IMG_0004.cr3", "camera RAW", b"\0\0\0\x18ftypcrx " + noise
    yield "layers.psd", "unsupported format", b"8BPS\0\1" + noise
    yield "new.jxl", "unsupported format", b"\xff\x0a" + noise
    yield "postscript.jpg", "unsupported format", encode_image(image.resize((8, 8)), "EPS")

    yield "400 megapixels.png", "over the limit", make_blank_png(20_000, 20_000)
    baseline = encode_image(image, "JPEG")
    yield "4 gigapixels.jpg", "over the limit", patch_jpeg_size(baseline, 65_000, 65_000)
    progressive = encode_image(image, "JPEG", progressive=True)
    yield "900 megapixels.jpg", "over the limit", patch_jpeg_size(progressive, 30_000, 30_000)


def make_messy_directory(root):
    """Fill `root`, and map the relative path of each file and link to its ExpectedEntry.

    Paths are as `os.fsdecode` returns them. A valid link has status "ignored", since its target is
    counted under its own path. One file is a sparse gigabyte, and one is a named pipe.
    """
    root, entries = Path(root), {}
    scenes = map(generate_scene, range(1000))

    def add_entry(name, status, **fields):
        name = os.fsdecode(name.encode("utf-8", "surrogateescape"))
        entries[name] = ExpectedEntry(status, **fields)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        return root / name

    for name, expected, data in _generate_variants(scenes):
        reference = f"plain/{name}.png"
        expected.convert("RGB").save(add_entry(reference, "indexed"), "PNG", compress_level=1)
        add_entry(f"variants/{name}", "indexed", reference_path=reference).write_bytes(data)
    add_entry("plain/huge.png", "indexed").write_bytes(encode_image(image := next(scenes)))
    path = add_entry("variants/200 megapixels.jpg", "indexed", reference_path="plain/huge.png")
    path.write_bytes(make_huge_jpeg(image, 17_328, 11_552))

    colours = ("black", "white", "teal")
    for name, image in {
        "1 x 1.png": Image.new("RGB", (1, 1), "orange"),
        "10000 x 3.jpg": next(scenes).resize((10_000, 3)),
        "3 x 10000.png": next(scenes).resize((3, 10_000)),
        **{f"{colour}.png": Image.new("RGB", SCENE_SIZE, colour) for colour in colours},
    }.items():
        image.save(add_entry(f"sizes/{name}", "indexed"))
    for name in UNUSUAL_NAMES:
        add_entry(f"names/{name}", "indexed").write_bytes(encode_image(next(scenes), "JPEG"))

    for name, reason, data in _generate_unreadable_files(next(scenes)):
        add_entry(f"bad/{name}", "skipped", reason=reason).write_bytes(data)
    with add_entry("bad/gigabyte.jpg", "skipped", reason="over the limit").open("wb") as file:
        file.write(encode_image(next(scenes), "JPEG"))
        file.truncate(2**30 + 1)
    os.mkfifo(add_entry("bad/pipe.jpg", "skipped"))
    add_entry("links/dangling.jpg", "skipped").symlink_to("nowhere.jpg")
    add_entry("links/itself.jpg", "skipped").symlink_to("itself.jpg")
    for name, target in [("a.jpg", "names/UPPER.JPG"), ("directory", "names/a"), ("loop", ".")]:
        add_entry(f"links/{name}", "ignored", link_target=target).symlink_to(f"../{target}")

    for name in SYSTEM_FILES:
        add_entry(name, "ignored").write_bytes(encode_image(next(scenes), "JPEG"))
    add_entry("notes.txt", "ignored").write_text("BMW trip, day 1\n")
    add_entry("clip.MOV", "ignored").write_bytes(b"\0\0\0\x14ftypqt  " + bytes(100))
    add_entry("README", "ignored").touch()
    return entries
