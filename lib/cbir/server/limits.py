"""The limits of the server. docs/server.md states each."""

MAX_HEADER_BYTES = 64 << 10  # with the URL
MAX_UPLOAD_BYTES = 100_000_000
MAX_SELECTION_BYTES = 10_000_000  # of JSON, which is parsed in memory
MAX_BUFFERED_UPLOAD_BYTES = 500_000_000  # of all requests together
UPLOAD_TIMEOUT_SECONDS = 30  # between two parts of a request's body
MAX_DECODE_BYTES = 500_000_000  # for an upload
MAX_PENDING_REQUEST_COUNT = 256  # running or queued
MAX_K = 1000
MAX_OFFSET = 10_000
MAX_QUERY_COUNT = 16
MAX_LIST_LENGTH = 100  # of `like`, `unlike`, `where` and `columns`
MAX_REGIONS_IMAGE_COUNT = 10_000  # for `rerank=regions` with `probes=all`
MAX_THUMBNAIL_SIDE = 4096
MAX_DUPLICATES_BYTES = 200_000_000  # of Parquet, which is held in memory
