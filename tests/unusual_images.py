"""Generate valid images that Pillow alone rejects or misreads."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
from PIL import Image, ImageDraw
from PIL.ExifTags import Base as Tag

from tests.messy import encode_image

PQ, HLG, SRGB = 16, 18, 13
BT2020, DISPLAY_P3 = 9, 12
FROM_BT709 = {
    BT2020: [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]],
    DISPLAY_P3: [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]],
}
PNG_HEADER_LENGTH = 33  # the signature and IHDR


def make_png_chunk(chunk_type, data, crc_error=0):
    crc = zlib.crc32(chunk_type + data) ^ crc_error
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", crc)


def insert_png_chunk(content, chunk, offset=PNG_HEADER_LENGTH):
    return content[:offset] + chunk + content[offset:]


def make_icon(side_count, color=(255, 255, 255, 255), **options):
    icon = Image.new("RGBA", (256, 256), (255, 255, 255, 0))
    ImageDraw.Draw(icon).regular_polygon((128, 128, 110), side_count, fill=color, **options)
    return icon


def encode_white_is_zero(gray, dtype="u2", white=65535, **options):
    values = ((255 - np.asarray(gray)) * (white / 255)).astype(dtype)
    return encode_image(values, "TIFF", tiffinfo={Tag.PhotometricInterpretation: 0}, **options)


def convert_to_linear(image):
    signal = np.asarray(image) / 255
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def apply_transfer(light, transfer, primaries=BT2020):
    """Return signal values in [0, 1] for linear BT.709 `light`, where 1 is 203 cd/m²."""
    light = light @ np.transpose(FROM_BT709[primaries])
    if transfer == PQ:
        power = (light * 0.0203) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    if transfer == HLG:
        display = light * 0.203
        scene = display / (display @ [0.2627, 0.6780, 0.0593] + 1e-9)[..., None] ** (1 / 6)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
        return np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithmic)
    return np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def encode_with_cicp(light, image_format, transfer, primaries=BT2020):
    signal = apply_transfer(light, transfer, primaries).clip(0, 1)
    if image_format == "HEIF":  # 10 bits
        samples, file = np.rint(signal * 65535).astype("<u2"), io.BytesIO()
        pillow_heif.from_bytes("RGB;16", signal.shape[1::-1], samples.tobytes()).save(
            file,
            quality=95,
            chroma=444,
            enc_params={"preset": "ultrafast"},
            color_primaries=primaries,
            transfer_characteristics=transfer,
            matrix_coefficients=9,
            full_range_flag=1,
        )
        return file.getvalue()
    content = encode_image(
        np.rint(signal * 255).astype(np.uint8), image_format, quality=100, subsampling="4:4:4"
    )
    if image_format == "PNG":
        return insert_png_chunk(
            content, make_png_chunk(b"cICP", bytes([primaries, transfer, 0, 1]))
        )
    offset = content.index(b"colrnclx") + 8
    return content[:offset] + struct.pack(">HH", primaries, transfer) + content[offset + 4 :]
