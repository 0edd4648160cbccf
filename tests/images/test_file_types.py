import pytest

from cbir.images import file_types
from cbir.images.formats import FORMATS
from tests.messy import SYSTEM_FILES, UNUSUAL_NAMES, encode_image, generate_scene


def test_system_files_are_distinguished_from_unusual_names():
    for path in SYSTEM_FILES:
        assert any(map(file_types.is_system_file, path.split("/"))), path
    for path in [*UNUSUAL_NAMES, "trash/bin.jpg", "thumbs/up.jpg", "my.git.jpg"]:
        assert not any(map(file_types.is_system_file, path.split("/"))), path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a.b.JpEg", "image"),
        ("a.NEF", "unsupported"),
        ("a.jpg.xmp", "other"),
        ("a.txt", "unknown"),
        ("jpg", "unknown"),
    ],
)
def test_file_is_classified_by_last_extension(name, expected):
    assert file_types.classify_extension(name) == expected


def test_unsupported_reason_contains_format_name():
    assert "camera RAW" in file_types.get_unsupported_reason("a.Cr3")
    assert "PSD" in file_types.get_unsupported_reason("a.psd")


@pytest.mark.parametrize("image_format", [*FORMATS, "PPM", "JPEG2000", "EPS"])
def test_image_format_is_detected_from_header(image_format):
    header = encode_image(generate_scene(0, (32, 32)), image_format)[: file_types.HEADER_BYTES]
    assert file_types.has_image_signature(header)
    assert file_types.detect_supported_format(header) == (
        image_format if image_format in FORMATS else None
    )


@pytest.mark.parametrize(
    "header",
    [b"", b"BMW service log, 2019", b"P1 is urgent", b"\0\0\0\x18ftypmp42", b"RIFF1234WAVE"],
)
def test_non_image_header_has_no_image_signature(header):
    assert not file_types.has_image_signature(header)
