"""The distributions of a snapshot's labels, sizes, formats and dates, in bounded memory."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jinja2.filters import do_filesizeformat as format_file_size

from cbir.executors.base import group_tables
from cbir.pipelines.operations import Column
from cbir.store.rows import RowReader
from cbir.store.snapshot import Snapshot

MAX_BAR_COUNT = 20
MAX_TRACKED_VALUE_COUNT = 100_000

_BATCH_BYTES = 4 << 20
_CACHE_BYTES = 64 << 20
_IMAGE_COLUMNS = ["width", "height", "file_size", "format", "date_taken"]
_PIXEL_EDGES = [10_000, 50_000, 100_000, 500_000, *(n * 10**6 for n in (1, 2, 5, 10, 20, 50))]
_BYTE_EDGES = [factor * 10**exponent for exponent in range(3, 9) for factor in (1, 3)]


class Distribution(NamedTuple):
    title: str
    summary: str
    bars: list[tuple[str, int]]  # (value or range, row count)
    remainders: list[tuple[str, int]]  # the rows that no bar counts, by cause


class ValueCounter:
    """Counts the values of a column. If there are too many to hold, it forgets the rarest."""

    def __init__(self) -> None:
        self.counts = Counter[Any]()
        self.row_count = self.null_count = 0
        self.is_exact = True  # otherwise the counts, and their number, are lower bounds

    def add_values(self, column: Column) -> None:
        self.row_count += len(column)
        self.null_count += column.null_count
        self.counts.update(count_values(column))
        if len(self.counts) > MAX_TRACKED_VALUE_COUNT:
            self.counts = Counter(dict(self.counts.most_common(MAX_TRACKED_VALUE_COUNT // 2)))
            self.is_exact = False

    def create_distribution(
        self, title: str, summary: str, bars: list[tuple[str, int]], null_name: str = "unknown"
    ) -> Distribution:
        other_count = self.row_count - self.null_count - sum(count for _, count in bars)
        remainders = [("others", other_count), (null_name, self.null_count)]
        return Distribution(title, summary, bars, [item for item in remainders if item[1]])

    def list_most_common(self, title: str, null_name: str = "unknown") -> Distribution:
        bars = sorted(self.counts.items(), key=lambda item: (-item[1], item[0]))
        if not self.is_exact:
            summary = f"over {MAX_TRACKED_VALUE_COUNT:,} distinct; counts are lower bounds"
        elif len(bars) > MAX_BAR_COUNT:
            summary = f"{len(bars):,} distinct; the rarest has {bars[-1][1]:,}"
        else:
            summary = f"{len(bars):,} distinct"
        return self.create_distribution(title, summary, bars[:MAX_BAR_COUNT], null_name)


class Histogram:
    """Counts the values of an integer column in the ranges between `edges`."""

    def __init__(self, edges: list[int], format_value: Callable[[int], str]) -> None:
        self._edges, self._format_value = edges, format_value
        self._counts = np.zeros(len(edges) + 1, np.int64)
        self._extremes: list[int] = []
        self.total = 0

    def add_values(self, column: Column) -> None:
        if len(values := column.drop_null().to_numpy()):
            bins = np.searchsorted(self._edges, values, side="right")
            self._counts += np.bincount(bins, minlength=len(self._counts))
            extremes = [*self._extremes, int(values.min()), int(values.max())]
            self._extremes = [min(extremes), max(extremes)]
            self.total += int(values.sum())

    def list_ranges(self, title: str, row_count: int) -> Distribution:
        """Omit the empty ranges at both ends."""
        edges = list(map(self._format_value, self._edges))
        ranges = (f"{low} to {high}" for low, high in pairwise(edges))
        names = [f"under {edges[0]}", *ranges, f"{edges[-1]} or more"]
        bins = np.flatnonzero(self._counts).tolist()
        bars = (
            [(names[i], int(self._counts[i])) for i in range(bins[0], bins[-1] + 1)] if bins else []
        )
        summary = " to ".join(dict.fromkeys(map(self._format_value, self._extremes)))
        null_count = row_count - int(self._counts.sum())
        return Distribution(title, summary, bars, [("unknown", null_count)] if null_count else [])


def count_values(column: Column) -> Counter[Any]:
    """Count the values of `column` that are not null."""
    values, counts = pc.value_counts(column.drop_null()).flatten()
    return Counter(dict(zip(values.to_pylist(), counts.to_pylist(), strict=True)))


def describe_collection(snapshot: Snapshot) -> list[Distribution]:
    """Read the live rows once. An index of vectors has only the distribution of its labels."""
    labels, dimensions, formats, months = (ValueCounter() for _ in range(4))
    pixel_counts = Histogram(_PIXEL_EDGES, lambda count: f"{count / 1e6:.3g} MP")
    file_sizes = Histogram(_BYTE_EDGES, lambda size: format_file_size(size).replace(".0 ", " "))
    for rows in group_tables(_read_segments(snapshot), _BATCH_BYTES):
        labels.add_values(rows["label"])
        if snapshot.has_images:
            sides = (rows[name].cast(pa.string()) for name in ("width", "height"))
            dimensions.add_values(pc.binary_join_element_wise(*sides, " × "))
            pixel_counts.add_values(pc.multiply(rows["width"].cast(pa.int64()), rows["height"]))
            file_sizes.add_values(rows["file_size"])
            formats.add_values(rows["format"])
            dates = rows["date_taken"]
            months.add_values(
                pc.add(pc.multiply(pc.year(dates), 12), pc.subtract(pc.month(dates), 1))
            )
    label_distribution = labels.list_most_common("Labels", "no label")
    if not snapshot.has_images:
        return [label_distribution]
    sizes = file_sizes.list_ranges("File sizes", labels.row_count)
    return [
        label_distribution,
        dimensions.list_most_common("Width × height"),
        pixel_counts.list_ranges("Megapixels", labels.row_count),
        sizes._replace(summary=f"{sizes.summary}; {format_file_size(file_sizes.total)} in all"),
        formats.list_most_common("Formats"),
        list_periods(months),
    ]


def _read_segments(snapshot: Snapshot) -> Iterator[pa.Table]:
    columns = ["label", *(_IMAGE_COLUMNS if snapshot.has_images else ())]
    reader = RowReader(snapshot, _CACHE_BYTES)
    for arrays in reader.iterate_columns(range(len(snapshot.segments)), columns):
        yield pa.table(arrays, columns)


def list_periods(months: ValueCounter) -> Distribution:
    """Group `months`, counted from year 0, by the shortest period that needs few enough bars."""
    for month_count in (1, 12, 60, 120, 1200, 12_000):
        counts = Counter[int]()
        for month, count in months.counts.items():
            counts[month - month % month_count] += count
        if len(counts) <= MAX_BAR_COUNT:
            break
    bars = [(_format_period(start, month_count), counts[start]) for start in sorted(counts)]
    extremes = (min(months.counts), max(months.counts)) if bars else ()
    summary = " to ".join(dict.fromkeys(_format_period(month, 1) for month in extremes))
    return months.create_distribution("Dates taken", summary, bars, "no date")


def _format_period(first_month: int, month_count: int) -> str:
    year, month = divmod(first_month, 12)
    if month_count == 1:
        return f"{year}-{month + 1:02}"
    return str(year) if month_count == 12 else f"{year} to {year + month_count // 12 - 1}"
