"""Read an image's CICP colour description (ITU-T H.273), which Pillow does not report."""

import struct
from contextlib import suppress
from typing import IO, NamedTuple

from PIL import Image

from cbir.images import png
from cbir.images.boxes import split_boxes

PQ, HLG = 16, 18  # transfer characteristics
BT2020, DISPLAY_P3 = 9, 12  # colour primaries

_INFO_KEY = "cbir_cicp"


class Cicp(NamedTuple):
    primaries: int
    transfer: int

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)


def attach_cicp(image: Image.Image, file: IO[bytes]) -> None:
    """Copy the CICP of `file` to `image.info`. A malformed CICP is ignored."""
    if image.format not in ("PNG", "AVIF", "HEIF"):
        return
    position = file.tell()
    with suppress(struct.error, LookupError):
        if cicp := _read_png_chunk(file) if image.format == "PNG" else _read_nclx_box(file):
            image.info[_INFO_KEY] = cicp
    file.seek(position)


def get_cicp(image: Image.Image) -> Cicp | None:
    """Return the CICP of `image` if it is HDR, or wide-gamut with no ICC profile, else None."""
    cicp: Cicp | None = image.info.get(_INFO_KEY)
    if nclx := image.info.get("nclx_profile"):  # pillow_heif sets it for each frame
        cicp = Cicp(nclx["color_primaries"], nclx["transfer_characteristics"])
    if cicp and cicp.is_hdr:
        return cicp
    if isinstance(profile := image.info.get("icc_profile"), bytes):
        cicp = _read_icc_tag(profile)
        return cicp if cicp and cicp.is_hdr else None
    return cicp if cicp and cicp.primaries in (BT2020, DISPLAY_P3) else None


def _read_icc_tag(profile: bytes) -> Cicp | None:
    """ICC 4.4 marks HDR with a `cicp` tag, which LittleCMS does not apply."""
    with suppress(struct.error):
        (tag_count,) = struct.unpack_from(">I", profile, 128)
        for signature, offset in struct.iter_unpack(">4sI4x", profile[132 : 132 + 12 * tag_count]):
            if signature == b"cicp":
                return Cicp(*struct.unpack_from(">8xBB", profile, offset))
    return None


def _read_png_chunk(file: IO[bytes]) -> Cicp | None:
    for chunk in png.list_chunks(file):
        if chunk.type == b"cICP":
            return Cicp(*struct.unpack(">BB", file.read(2)))
        if chunk.type == b"IDAT":
            break
    return None


def _read_nclx_box(file: IO[bytes]) -> Cicp | None:
    """Read `colr` of the primary item only: an SDR file with a gain map also has a PQ item."""
    file.seek(0)
    meta = dict(split_boxes(dict(split_boxes(memoryview(file.read())))[b"meta"][4:]))
    primary_item_id = int.from_bytes(meta[b"pitm"][4:])
    item_properties = dict(split_boxes(meta[b"iprp"]))
    properties = list(split_boxes(item_properties[b"ipco"]))
    for index in _find_property_indices(item_properties[b"ipma"], primary_item_id):
        box_type, payload = properties[index]
        if box_type == b"colr" and bytes(payload[:4]) == b"nclx":
            return Cicp(*struct.unpack_from(">HH", payload, 4))
    return None


def _find_property_indices(ipma: memoryview, item_id: int) -> list[int]:
    """Return the zero-based indices into `ipco` that `ipma` associates with `item_id`."""
    entry_header = struct.Struct(">IB" if ipma[0] else ">HB")
    index_format, index_mask = ("H", 0x7FFF) if ipma[3] & 1 else ("B", 0x7F)
    offset = 8
    while offset < len(ipma):
        entry_id, association_count = entry_header.unpack_from(ipma, offset)
        associations = struct.Struct(f">{association_count}{index_format}")
        offset += entry_header.size
        if entry_id == item_id:
            indices = (value & index_mask for value in associations.unpack_from(ipma, offset))
            return [index - 1 for index in indices if index]
        offset += associations.size
    return []
