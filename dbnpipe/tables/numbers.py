"""Parsing formatted numbers, such as 1,234.5 and 1.234,5 and (12) and $5 and 7%."""

import pyarrow as pa
import pyarrow.compute as pc

from dbnpipe.backend import Float64Array
from dbnpipe.tables.cells import raise_on_first_invalid

_CURRENCY_PATTERN = "[$€£¥₹]"
_NUMBER_PATTERN = (
    rf"^(?P<prefix>\(?[-+]? ?{_CURRENCY_PATTERN}? ?-?)(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?[.,]?)"
    rf"(?P<exponent>(?:[eE][-+]?\d+)?) ?(?P<suffix>(?:%|{_CURRENCY_PATTERN})?[-)]?)$"
)
# The valid digit sequences by decimal mark. Indian grouping (12,34,567) has groups of two.
_DIGIT_PATTERNS = {
    mark: rf"^([1-9]\d{{0,2}}([{grouping}' ]\d{{2,3}})*[{grouping}' ]\d{{3}}|\d*)([{mark}]\d*)?$"
    for mark, grouping in ((".", ","), (",", "."))
}


def parse_numbers(text: pa.Array, decimal_mark: str) -> Float64Array:
    """Parse strings as numbers. Null becomes NaN, (12) becomes -12 and 7% becomes 0.07.

    Raises
    ------
    InvalidCellError
        If a string is not a number with `decimal_mark`, which is "." or ",".
    """
    if decimal_mark == ".":
        try:
            return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            pass  # some cells are formatted, and need the slower path below
    prefix, digits, exponent, suffix = _extract_parts(text).flatten()
    is_balanced = pc.equal(pc.starts_with(prefix, "("), pc.ends_with(suffix, ")"))
    is_number = pc.and_(
        pc.match_substring_regex(digits, _DIGIT_PATTERNS[decimal_mark]), is_balanced
    )
    raise_on_first_invalid(
        pc.and_not(text.is_valid(), is_number.fill_null(False)), "is not a number"
    )

    digits = pc.replace_substring_regex(digits, rf"[^\d{decimal_mark}]", "")
    digits = pc.replace_substring(digits, decimal_mark, ".")
    values = pc.binary_join_element_wise(digits, exponent, "").cast(pa.float64())
    affixes = pc.binary_join_element_wise(prefix, suffix, "")
    values = pc.if_else(pc.match_substring_regex(affixes, "[-(]"), pc.negate(values), values)
    values = pc.if_else(pc.match_substring(suffix, "%"), pc.divide(values, 100), values)
    return values.to_numpy(zero_copy_only=False)


def match_numbers(text: pa.Array) -> pa.Array:
    """Return a mask of the strings that are numbers with either decimal mark."""
    return pc.or_(*_match_by_decimal_mark(text))


def match_numbers_containing(text: pa.Array, characters: str) -> pa.Array:
    """Return a mask of the strings that are numbers and contain one of `characters`."""
    return pc.and_(pc.match_substring_regex(text, f"[{characters}]"), match_numbers(text))


def detect_decimal_mark(text: pa.Array) -> str | None:
    """Return the decimal mark with which more strings are numbers, or None on a tie."""
    with_point, with_comma = _match_by_decimal_mark(text)
    if with_point.true_count == with_comma.true_count:
        return None
    return "." if with_point.true_count > with_comma.true_count else ","


def check_single_currency(text: pa.Array, previous_symbol: str | None) -> str | None:
    """Return the column's currency symbol, given that of its previous batches.

    Raises
    ------
    InvalidCellError
        If a second symbol occurs, because amounts in two currencies are not comparable.
    """
    if not pc.match_substring_regex(text, _CURRENCY_PATTERN).true_count:
        return previous_symbol
    matches = pc.extract_regex(text, f"(?P<symbol>{_CURRENCY_PATTERN})")
    symbols = pc.struct_field(matches, "symbol")
    expected_symbol = previous_symbol or symbols.drop_null()[0].as_py()
    raise_on_first_invalid(
        pc.not_equal(symbols, expected_symbol).fill_null(False),
        f"is not in {expected_symbol}, the currency of the previous rows",
    )
    return expected_symbol


def _extract_parts(text: pa.Array) -> pa.StructArray:
    """Return the groups of `_NUMBER_PATTERN`, or null where it does not match."""
    if pc.string_is_ascii(text).false_count:
        text = pc.utf8_normalize(text, "NFKC")  # full-width digits and no-break spaces
        text = pc.replace_substring_regex(text, "[\N{MINUS SIGN}\N{EN DASH}]", "-")
        text = pc.replace_substring(text, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return pc.extract_regex(text, _NUMBER_PATTERN)


def _match_by_decimal_mark(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return masks of the numbers that are valid with a decimal point, and with a comma."""
    digits = pc.struct_field(_extract_parts(text), "digits")
    with_point = pc.match_substring_regex(digits, _DIGIT_PATTERNS["."])
    with_comma = pc.match_substring_regex(digits, _DIGIT_PATTERNS[","])
    return with_point.fill_null(False), with_comma.fill_null(False)
