"""What the routes share: the index, its duplicates and the workers. It follows their updates."""

import logging
from collections.abc import Callable
from functools import partial
from threading import Event

from cbir.errors import CbirError, MissingCapabilityError, format_error
from cbir.filesystem import open_directory
from cbir.filesystem.locations import Location
from cbir.formatting import format_count
from cbir.index import Index
from cbir.search.view import SnapshotView
from cbir.server.groups import DuplicateGroups, list_result_files
from cbir.server.metrics import Metrics
from cbir.server.workers import WorkerPool

LOCAL_REFRESH_SECONDS = 1.0
REMOTE_REFRESH_SECONDS = 5.0

logger = logging.getLogger("cbir.server")


class ServerState:
    def __init__(self, index: Index, duplicates: Location | None = None) -> None:
        self.index, self.metrics = index, Metrics(index)
        self.duplicates = None
        if duplicates is not None:
            self.duplicates = DuplicateGroups.read(open_directory(duplicates), index.row_reader)
        is_remote = index.row_reader.is_remote
        # A page requests dozens of thumbnails at once, and a search must not queue behind those.
        self.search_pool = WorkerPool("search", is_remote)
        self.picture_pool = WorkerPool("picture", is_remote or "://" in index.snapshot.source)
        polls_bucket = is_remote or (self.duplicates and self.duplicates.directory.is_remote)
        self._refresh_seconds = REMOTE_REFRESH_SECONDS if polls_bucket else LOCAL_REFRESH_SECONDS
        self.refresh_error = ""  # of the last check for updates
        self._is_stopped = Event()

    async def read_snapshot[Result](self, operation: Callable[[SnapshotView], Result]) -> Result:
        return await self.search_pool.run_task(partial(self.index.read_snapshot, operation))

    def require_duplicates(self) -> DuplicateGroups:
        if self.duplicates is None:
            raise MissingCapabilityError(
                "the server has no duplicates; start it with --duplicates OUT"
            )
        return self.duplicates

    def follow_updates(self) -> None:
        """Poll until `stop`. After a failure, the data that is open continues to be served."""
        while not self._is_stopped.wait(self._refresh_seconds):
            try:
                self._load_updates()
                self.refresh_error = ""
            except Exception as error:
                self.metrics.refresh_failures.inc()
                message = (
                    format_error(error) if isinstance(error, CbirError | OSError) else repr(error)
                )
                if message != self.refresh_error:
                    logger.error("cannot check for updates: %s", message)
                self.refresh_error = message

    def stop(self) -> None:
        self._is_stopped.set()
        self.search_pool.shut_down()
        self.picture_pool.shut_down()

    def _load_updates(self) -> None:
        if self.index.refresh():
            number, image_count = self.index.snapshot.manifest.snapshot_number, len(self.index)
            logger.info("Serving snapshot %d, of %s.", number, format_count(image_count, "image"))
        if (groups := self.duplicates) and list_result_files(groups.directory) not in (
            [],
            groups.files,
        ):
            self.duplicates = DuplicateGroups.read(groups.directory, self.index.row_reader)
