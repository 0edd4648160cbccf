"""Split the text of a `--where` condition into its column, operator and values."""

import re
from collections.abc import Collection
from typing import NamedTuple

from cbir.errors import UsageError

SYNTAX_HINT = (
    "give each condition its own --where if all must hold, write `COLUMN in a, b` for any of "
    "several values or `COLUMN ~ text` for a substring, or quote the value"
)
_OPERATOR_PATTERN = r"<=|>=|!=|<>|==|=|<|>|~|\sin\s|\scontains\s"
_OPERATOR_ALIASES = {"==": "=", "<>": "!=", "contains": "~"}
_QUOTED_PATTERN = r"'(?:[^']|'')*'|\"(?:[^\"]|\"\")*\""
_EXPRESSION_PATTERN = r"""
    [,;&|<>=~*]                              # list separators, operators and wildcards
    | (?:^|\s) (?:and|or|not|nor|xor) [\s(]
    | ^['"`‘’“”„«(\[{!%^] | ["`”»%$]$        # stray quotes, brackets, LIKE and regex patterns
    | ^null$
"""
_REGEX_FLAGS = re.IGNORECASE | re.DOTALL


class Comparison(NamedTuple):
    """A condition as text, with the quotes removed from `values`."""

    column: str
    operator: str
    values: list[str]
    ambiguous_values: list[str]  # unquoted, and also readable as a list or an expression

    def format_quoted(self) -> str:
        """Return equivalent text in which every value is quoted, so none is ambiguous."""
        quoted_values = ("'" + value.replace("'", "''") + "'" for value in self.values)
        return f"{self.column} {self.operator} {', '.join(quoted_values)}"


def split_condition(text: str, columns: Collection[str]) -> Comparison:
    """Split `text` at the first operator after the name of one of `columns`."""
    # Longest first, because a column's name may itself contain ` in ` or `<`.
    column_pattern = "|".join(map(re.escape, sorted(columns, key=len, reverse=True)))
    match = re.fullmatch(
        rf"(['\"]?(?:{column_pattern})['\"]?\s*?|.*?)({_OPERATOR_PATTERN})(.*)",
        text.strip(),
        _REGEX_FLAGS,
    )
    if not match or not (operand := match[3].strip()):
        raise UsageError(
            f"cannot parse the condition {text!r}; expected COLUMN OP VALUE, with OP one of "
            "=, !=, <, <=, >, >=, ~ (contains) and in"
        )
    column, operator = _strip_quotes(match[1].strip()).lower(), match[2].strip().lower()
    if column not in columns:
        if re.search(r"^not\b|\snot$|^!|!$", column):
            raise UsageError(
                f"`not` is unsupported in {text!r}; pass a --where with != for each value"
            )
        raise UsageError(f"unknown column {column!r}; expected one of {', '.join(columns)}")
    second_condition = (
        rf"(?:\s(?:and|or)\s|&&|\|\|)[\s(]*(?:{column_pattern})\s*(?:{_OPERATOR_PATTERN})"
    )
    masked_operand = re.sub(_QUOTED_PATTERN, "''", operand)
    if operand[0] in "<>=" or re.search(second_condition, masked_operand, _REGEX_FLAGS):
        raise UsageError(f"the condition {text!r} has more than one operator; {SYNTAX_HINT}")
    items = _split_list(operand) if operator == "in" else [operand]
    keyword_condition = rf"(?:^|\s)(?:{column_pattern})\s+(?:in|contains|like|is|between)\s"
    ambiguity_pattern = re.compile(
        f"{_EXPRESSION_PATTERN}|{keyword_condition}", _REGEX_FLAGS | re.VERBOSE
    )
    return Comparison(
        column,
        _OPERATOR_ALIASES.get(operator, operator),
        [_strip_quotes(item) for item in items],
        [
            _strip_quotes(item)
            for item in items
            if not _is_quoted(item) and ambiguity_pattern.search(item)
        ],
    )


def _split_list(operand: str) -> list[str]:
    content = operand[1:-1] if operand[0] + operand[-1] in ("()", "[]") else operand
    items = re.findall(rf"\s*({_QUOTED_PATTERN}|[^,]+)\s*(?:,|$)", content)
    return [item.strip() for item in items] or [""]


def _is_quoted(text: str) -> bool:
    return re.fullmatch(_QUOTED_PATTERN, text) is not None


def _strip_quotes(text: str) -> str:
    """Remove the enclosing quotes. As in SQL, a doubled quote between them is an escaped quote."""
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].replace(text[0] * 2, text[0])
    return text
