"""Reads the values of a job file: text, lists, counts, times and sizes."""

import re
from collections.abc import Mapping
from pathlib import Path

from qc.ir.errors import InputError

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("ib", 1024))
}


def as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]


def describe(value: object) -> str:
    if isinstance(value, Mapping | list | tuple):
        return "a table" if isinstance(value, Mapping) else "a list"
    return str(value).lower() if isinstance(value, bool) else f"'{value}'"


def text_of(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise InputError(f"expected text or a number, not {describe(value)}")
    if re.search(r"[\0-\x1f]", str(value)):
        fix = "between double quotes a backslash starts an escape: use forward slashes, or single quotes"
        raise InputError(f"{str(value)!r} holds a control character", fix=fix)
    return str(value)


def read_count(value: object) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,3}", text_of(value)):
        raise InputError(f"expected a whole number from 1 to 9999, not {describe(value)}")
    return int(text_of(value))


def read_seconds(value: object) -> float:
    return _quantity(value, _SECONDS, "a time such as 90s, 10m or 2h")


def read_bytes(value: object) -> float:
    return _quantity(value, _BYTES, "a size with its unit, such as 500MB or 4GB")


def _quantity(value: object, units: Mapping[str, int], wanted: str) -> float:
    match = re.fullmatch(r"\s*([0-9]{1,12}(?:\.[0-9]+)?)\s*([a-z]*)\s*", text_of(value).lower())
    if not match or match[2] not in units or not float(match[1]):
        raise InputError(f"expected {wanted}, not {describe(value)}")
    return float(match[1]) * units[match[2]]
