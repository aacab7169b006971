"""Numbers that are written with a unit or a sign, such as 12.10%, 74 bhp and $1,200."""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_CURRENCY_SIGNS = "$€£¥₹₩₽₺₪₫₴₦₱฿¢"
_CURRENCY_CODES = "USD EUR GBP JPY CNY RMB INR CHF CAD AUD NZD SEK NOK DKK PLN CZK BRL MXN ZAR Rs"
_CURRENCY_WORDS = (*_CURRENCY_CODES.split(), "kr", "zł", "Kč", "Ft", "円", "元")
_WITH_POINTS = ("$", "US$", "USD", "£", "GBP", "¥", "₹", "Rs")  # written with a decimal point
# Any other word is a unit only where the column shows it: see `is_unit`.
_COMMON_UNITS = """
    m km cm mm nm µm mi in ft yd ha m2 m3 cm2 cm3 km2 ft2 sqft sqm g kg Kg KG mg µg t lb oz l L ml mL
    cl dl cc CC s ms µs ns sec min h hr yr mph kph W kW MW GW Wh kWh MWh V kV mV mA mAh Ah J kJ N Nm Pa
    hPa kPa MPa bar psi Hz kHz MHz GHz dB hp HP bhp PS k K M bn kB KB MB GB TB Mbps px pt pp bp x
"""
_UNITS = frozenset(_COMMON_UNITS.split())
_ENDS_OF_LABELS = ("st", "nd", "rd", "th", "am", "pm")

_LETTERS = "a-zA-ZµμΩÀ-ÖØ-öø-ž円元"
_WORD = rf"(?:sq\.? |cu\.? |fl\.? )?(?:[ck]?m[23]|ft[23]|[{_LETTERS}]+[²³]?)\.?"
_SIGN = rf"[A-Z]{{0,2}}[{_CURRENCY_SIGNS}]"
_BEFORE = rf"{_SIGN}|(?:{_CURRENCY_CODES.replace(' ', '|')})\.?"
_AFTER = rf"(?:{_SIGN}|[%‰℃℉]|° ?[CF]?|{_WORD})?(?:/{_WORD})*"
_SPACES = " \u00a0\u202f"
_GAP = f"[{_SPACES}]?"
# Valid for both Python and Arrow. A minus or a bracket may stand on either side of a unit.
_MEASURE = (
    rf"^(?P<opening>[-+−(]?)(?P<before>{_BEFORE}|){_GAP}"
    rf"(?P<number>[-+−(]?[.,]?\d(?:[\d.,'’{_SPACES}]*\d)?(?:[eE][-+]?\d+)?\)?)"
    rf"{_GAP}(?P<after>{_AFTER})(?P<closing>[-)]?)$"
)


class Split(NamedTuple):
    """A value that is no number with a unit stays whole, and has the unit ""."""

    numbers: pa.Array
    units: pa.Array


def has_unit(value: str) -> bool:
    """A test of one value, which is far cheaper than a call to Arrow."""
    found = re.match(_MEASURE, value)
    return found is not None and bool(found["before"] or found["after"])


def split_units(text: pa.Array) -> Split:
    parts = pc.extract_regex(text, _MEASURE)

    def joined(*names: str, separator: str) -> pa.Array:
        return pc.binary_join_element_wise(*(pc.struct_field(parts, n) for n in names), separator)

    numbers = pc.coalesce(joined("opening", "number", "closing", separator=""), text)
    units = pc.utf8_trim(joined("before", "after", separator=" "), " .").fill_null("")
    singular = pc.replace_substring_regex(units, "^([a-z]{2,})s$", r"\1")  # 1 year, 2 years
    return Split(numbers, singular)


def is_unit(unit: str, many_values: bool) -> bool:
    """Not the rest of a label, as in 1st, 12A, 4WD and 3 Series.

    A few values lose nothing as labels, so there a word in capitals gets the benefit of the doubt.
    """
    if is_known(unit):
        return True
    if unit.lower() in _ENDS_OF_LABELS:
        return False
    return len(unit) > 1 if many_values else len(unit) > 2 and unit.islower()


def is_known(unit: str) -> bool:
    """Whether it is a common unit, or holds a sign that no word has."""
    return unit in _UNITS or is_money(unit) or re.search("[%‰℃℉°²³]|./", unit) is not None


def is_money(unit: str) -> bool:
    return unit in _CURRENCY_WORDS or any(sign in unit for sign in _CURRENCY_SIGNS)


def has_decimal_point(unit: str, value: str) -> bool:
    """Of a number such as 1,200 or 1.200, where nothing else shows what its separator is.

    Money seldom has three decimals, so its comma parts thousands, and its point may too.
    """
    if "," in value:
        return is_money(unit)
    return not is_money(unit) or unit in _WITH_POINTS
