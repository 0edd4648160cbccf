import sys

import pytest
from PIL import AvifImagePlugin, Image, WebPImagePlugin

from cbir.images.decode import decode_image
from cbir.images.missing_codecs import MissingCodecError
from tests.messy import encode_image, generate_scene

SIZE = (64, 64)


@pytest.mark.parametrize(
    ("image_format", "remove_codec"),
    [
        ("HEIF", lambda patch: patch.setitem(sys.modules, "pillow_heif.as_plugin", None)),
        ("AVIF", lambda patch: patch.setattr(AvifImagePlugin, "SUPPORTED", False)),
        ("WEBP", lambda patch: patch.setattr(WebPImagePlugin, "SUPPORTED", False)),
        ("TIFF", lambda patch: patch.delattr(Image.core, "libtiff_decoder")),
        ("JPEG", lambda patch: patch.delattr(Image.core, "jpeg_decoder")),
    ],
)
def test_missing_codec_error_names_the_format(image_format, remove_codec, monkeypatch):
    content = encode_image(generate_scene(1), image_format, compression="tiff_lzw")
    remove_codec(monkeypatch)
    with pytest.raises(MissingCodecError, match=f"missing codec for {image_format} .*: install"):
        decode_image(content, SIZE)


def test_compression_that_libheif_lacks_is_a_missing_codec():
    av1_in_heif = encode_image(generate_scene(1), "AVIF").replace(b"avif", b"heic")
    with pytest.raises(MissingCodecError, match="missing codec for HEIF"):
        decode_image(av1_in_heif, SIZE)


def test_compression_that_libtiff_lacks_is_a_missing_codec():
    compression_tag = b"\x03\x01\x03\0\x01\0\0\0"
    content = encode_image(generate_scene(1), "TIFF").replace(
        compression_tag + b"\x01\0", compression_tag + (50001).to_bytes(2, "little")
    )
    with pytest.raises(MissingCodecError, match="no webp in libtiff"):
        decode_image(content, SIZE)
