"""The unit beside a number, so that 5 kg is not taken for 5 km. Nothing is converted. An unknown word is no unit."""

from typing import NamedTuple

import regex

_SPELLINGS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("inch inches", "ft foot feet", "yd yard", "mi mile", "acre", "ha hectare"),
    *("mg milligram", "g gram", "kg kilo kilogram", "ton tonne", "oz ounce", "lb pound"),
    *("ml milliliter millilitre", "l liter litre", "gal gallon", "qt quart", "pint", "cup"),
    *("ms millisecond", "s sec second", "min minute", "h hr hour", "day", "wk week", "month", "yr year"),
    *("°c celsius ° degree", "°f fahrenheit ° degree", "kelvin degree", "rad radian", "% percent", "‰"),
    *("$ dollar usd", "¢ cent", "€ euro eur", "£ pound gbp", "¥ yen yuan", "₹ rupee inr"),
    *("w watt", "kw kilowatt", "kwh", "j joule", "kj kilojoule", "v volt", "hz hertz", "khz", "mhz", "ghz"),
    *("bit", "byte", "kb kilobyte", "mb megabyte", "gb gigabyte", "tb terabyte"),
)
"""Each is one unit's, in the singular. A word may stand for several, as pound does."""
_UNITS = [frozenset(spellings.split()) for spellings in _SPELLINGS]
_REWRITES = {
    r"\\circ": "°",
    r"\\(?:text\w*|mathrm|mbox)|\\[,;!]|[\\{}~*]": " ",
    r"(?:°|degrees?) *([cf])(?:elsius|ahrenheit)?\b": r"°\1",
    r"\bper cent\b": "%",
    r"\bmph\b": "mi/h",
    r"\bkph\b": "km/h",
}
_UNIT = regex.compile(
    r"""
    [ \p{Zs}-]* (?: (?<square>square|sq\.?)\ + | (?<cubic>cubic)\ + )?
    (?<name> °[cf]\b | [°%‰\p{Currency_Symbol}] | \p{L}+ )
    (?: \ * (?: (?<square>²|\^\ *2|squared) | (?<cubic>³|\^\ *3|cubed) ) )?
    (?: \ * (?:/|per\ ) \ * (?<per>\p{L}+) )?
    """,
    regex.VERBOSE,
)


class Unit(NamedTuple):
    """`name` and `per` hold the units that their words may stand for, and are empty if there is no such word."""

    name: frozenset[frozenset[str]] = frozenset()
    power: int = 1
    per: frozenset[frozenset[str]] = frozenset()

    def agrees_with(self, other: "Unit") -> bool:
        """What one of them leaves out is no difference: 5 agrees with 5 km, and $18 with $18 per hour."""
        if not (self.name and other.name):
            return True
        same_divisor = bool(self.per & other.per) or not (self.per and other.per)
        return bool(self.name & other.name) and self.power == other.power and same_divisor


def _meanings(word: str) -> frozenset[frozenset[str]]:
    as_written = frozenset(unit for unit in _UNITS if word in unit)
    return as_written or frozenset(unit for unit in _UNITS if len(word) > 2 and word.removesuffix("s") in unit)


def read_unit(text: str) -> Unit:
    """The one that plain text or LaTeX begins with."""
    text = text.lower()
    for pattern, replacement in _REWRITES.items():
        text = regex.sub(pattern, replacement, text)
    if not (found := _UNIT.match(text)):
        return Unit()
    power = 2 if found["square"] else 3 if found["cubic"] else 1
    return Unit(_meanings(found["name"]), power, _meanings(found["per"] or ""))
