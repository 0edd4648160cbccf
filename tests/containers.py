"""Write tar, zip and Parquet containers from a mapping of member names to bytes."""

import io
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.photos import generate_photo

ARCHIVE_NAMES = ["a.tar", "a.tar.gz", "a.zip"]
CONTAINER_NAMES = [*ARCHIVE_NAMES, "a.parquet"]


def encode_photo(seed, quality=90):
    buffer = io.BytesIO()
    Image.fromarray(generate_photo(seed)).save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def create_photo_members(seeds):
    return {f"{seed:03}.jpg": encode_photo(seed) for seed in seeds}


def get_member_path(container_name, members, member_name):
    """A member of Parquet is named by its row."""
    is_parquet = container_name.endswith(".parquet")
    return f"{container_name}/{list(members).index(member_name) if is_parquet else member_name}"


def write_container(path, members, **options):
    """`members` is a dict, or a list of pairs that may repeat a name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pairs = list(members.items() if isinstance(members, dict) else members)
    if path.suffix == ".parquet":
        images = [{"bytes": content, "path": name} for name, content in pairs]
        pq.write_table(pa.table({"image": images}), path, **{"row_group_size": 4} | options)
    elif path.suffix == ".zip":
        with zipfile.ZipFile(
            path, "w", **{"compression": zipfile.ZIP_DEFLATED} | options
        ) as archive:
            for name, content in pairs:
                archive.writestr(name, content)
    else:
        with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", ""), **options) as archive:
            for name, content in pairs:
                info = tarfile.TarInfo(name)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))
    return path
