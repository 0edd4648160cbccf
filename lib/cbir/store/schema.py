"""The columns of the stored tables. docs/format.md defines each one."""

import pyarrow as pa

from cbir.sources.containers.members import LOCATOR

# Identifies a version of a source file without reading its content.
FILE_VERSION = pa.schema([("path", pa.string()), ("file_size", pa.int64()), ("stamp", pa.string())])

# The attributes of a decoded file, and the location of its row in the images table.
CONTENT = pa.schema(
    [
        ("hash", pa.binary()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("date_taken", pa.timestamp("us")),
        ("camera", pa.bool_()),
        ("format", pa.string()),
        ("part", pa.string()),
        ("row", pa.int32()),
    ]
)

# The reason that a file was skipped. `retry` marks a cause that can clear without a file change.
FAILURE = pa.schema([("reason", pa.string()), ("retry", pa.bool_())])

JOURNAL = pa.schema([*FILE_VERSION, *CONTENT, *FAILURE])
SKIPPED = pa.schema([*FILE_VERSION, *FAILURE])

IMAGES = pa.schema(
    [
        ("id", pa.int64()),
        *FILE_VERSION,
        ("hash", pa.binary()),
        ("descriptors", pa.list_(pa.float32())),
        ("thumbnail", pa.binary()),
        ("sharpness", pa.float32()),
    ]
)

IMAGES_WITH_KEYPOINTS = IMAGES.append(pa.field("keypoints", pa.binary()))

# A row for each visual word. The last three are arrays with an item for each of its postings.
KEYPOINTS = pa.schema(dict.fromkeys(("centroid", "codes", "frames", "keys"), pa.binary()))

# A row of the vectors table, without its vector and the user's `metadata` struct.
VECTOR_ROW = pa.schema(
    [
        ("id", pa.int64()),
        *FILE_VERSION,
        ("label", pa.string()),
        ("digest", pa.int64()),
        ("modified", pa.float64()),
        ("link", pa.bool_()),
        *CONTENT,
    ]
)

# A file in a container. The `stamp` of an image is its `hash` in hexadecimal.
MEMBER_ENTRY = pa.schema(
    [
        ("path", pa.string()),
        ("status", pa.string()),
        ("file_size", pa.int64()),
        ("stamp", pa.string()),
        ("modified", pa.float64()),
        ("reason", pa.string()),
        ("locator", LOCATOR),
    ]
)
# A file of the members table may also have a `metadata` struct, with fields of its own.
MEMBERS = MEMBER_ENTRY.append(pa.field("label", pa.string()))

CONTAINERS = pa.schema(
    [
        *FILE_VERSION,
        *FAILURE,
        ("parts", pa.list_(pa.string())),
        ("retained_parts", pa.list_(pa.string())),
        ("columns", pa.string()),
    ]
)

# The files that a task wrote. A file list of format 1 has only these columns.
FILES = pa.schema(
    [
        ("name", pa.string()),
        ("table", pa.string()),
        ("cluster", pa.int32()),
        ("rows", pa.int64()),
        ("bytes", pa.int64()),
    ]
)

FILE_LIST = pa.schema([*FILES, ("segment", pa.int32()), ("deletion_vector", pa.binary())])

# A column has the same type in every table that has it.
COLUMN_TYPES = {
    field.name: field.type
    for field in (*VECTOR_ROW, *IMAGES_WITH_KEYPOINTS, *KEYPOINTS, *MEMBERS, *CONTAINERS, *FILES)
}
COLUMN_TYPES["vector"] = pa.list_(pa.float32())

# Files of earlier releases lack these columns, which then read as null.
OPTIONAL_COLUMNS = frozenset({"sharpness"})

# Re-rankers fetch single rows of the images table, and a row group is the smallest read unit.
IMAGE_ROW_GROUP_SIZE = 64
