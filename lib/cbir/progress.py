"""Progress reporting for long-running jobs."""

import logging

logger = logging.getLogger("cbir")


class Progress:
    """Reports to the `cbir` logger. The CLI's displays are subclasses."""

    def start_step(self, name: str, total: int | None = None) -> None:
        """Start the step `name`, which has `total` items, or None if the count is unknown."""
        logger.info("%s", name)

    def set_completed(self, completed_count: int) -> None:
        """Report that `completed_count` items of the current step have been processed."""
        logger.debug("%d completed", completed_count)

    def report_warning(self, message: str) -> None:
        """Report a problem that does not stop the job."""
        logger.warning("%s", message)
