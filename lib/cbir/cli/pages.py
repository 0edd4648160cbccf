"""The `--html` flag: validate the location of a page, and write the page."""

from cbir.cli.output import print_message
from cbir.errors import UsageError


def check_page_location(page_location: str, output_location: str) -> None:
    """Raise before the job starts if the page cannot be written, or would be inside its output."""
    from cbir import report
    from cbir.filesystem import open_directory

    if open_directory(page_location).location.startswith(
        open_directory(output_location).location + "/"
    ):
        raise UsageError(
            f"{page_location} is inside OUT, which holds only Parquet; put the page beside it"
        )
    report.check_destination(page_location)


def write_page(page: str, location: str) -> None:
    """Write `page` to `location`, and print its location and size on stderr."""
    from jinja2.filters import do_filesizeformat as format_file_size

    from cbir import report

    report.write_page(page, location)
    print_message(f"Wrote an HTML page to {location} ({format_file_size(len(page.encode()))}).")
