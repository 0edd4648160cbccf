"""Column expressions for a caller's DataFrame, whose column names are arbitrary."""

from collections.abc import Callable

from pyspark.sql import Column
from pyspark.sql import functions as F


def quote_column(name: str) -> Column:
    """Unquoted, a dot in `name` would select a struct's field."""
    return F.col(f"`{name.replace('`', '``')}`")


def convert_non_null(name: str, convert: Callable[[Column], Column]) -> Column:
    """MLlib's conversions fail on a null, which stands for an image that could not be read."""
    return F.when(F.isnotnull(quote_column(name)), convert(quote_column(name)))
