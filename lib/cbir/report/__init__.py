"""Self-contained HTML pages: thumbnails are embedded, and no network or script is needed."""

from cbir.report.audit import render_audit_page
from cbir.report.destination import check_destination, write_page
from cbir.report.duplicates import render_duplicates_page
from cbir.report.evaluation import render_evaluation_page
from cbir.report.info import render_info_page
from cbir.report.match import render_match_page
from cbir.report.search import render_search_page

__all__ = [
    "check_destination",
    "render_audit_page",
    "render_duplicates_page",
    "render_evaluation_page",
    "render_info_page",
    "render_match_page",
    "render_search_page",
    "write_page",
]
