"""Reads the true class of each sample."""

import csv
import re
from pathlib import Path, PurePosixPath

from qc.ir.errors import InputError
from qc.runtime.files import read_text
from qc.runtime.samples import Samples
from qc.runtime.samples.arrays import open_arrays

MAX_BYTES = 64 << 20
_LABEL_HEADINGS = ("label", "labels", "class", "class_id", "target", "y")
_NUMBER = re.compile(r"\+?\d{1,9}(?:[.,]0*|(?:\.\d+)?[eE]\+?0?\d)?", re.ASCII)
_FIX = "write one class number to a line, or a file name and a class number"


def read_labels(path: Path, samples: Samples) -> list[int]:
    """One class for each of the user's samples, in their order."""
    if path.suffix.lower() == ".npy":
        array = next(iter(open_arrays(path).values())).whole()
        if array.dtype.kind not in "iu" or array.size != len(array.reshape(-1)) or array.squeeze().ndim > 1:
            raise InputError("labels must be a vector of integers", str(path))
        return _counted(array.reshape(-1).tolist(), samples, path)
    rows = _labelled_rows(path)
    names = [sample.label for sample in samples.items]
    by_name: dict[str, int] = {}
    for line, cells, label in rows:
        for key in dict.fromkeys(key for cell in cells for key in _keys(cell) if not key.isdecimal() or "." in cell):
            if by_name.setdefault(key, label) != label:
                by_name[key] = -line
    if not any(PurePosixPath(name).suffix for name in names) or not any(cells for _, cells, _ in rows):
        return _counted([label for _, _, label in rows], samples, path)
    if samples.rows != len(samples):
        raise InputError("labels by file name need a model that takes one sample at a time", str(path), _FIX)
    by_name |= {cell: label for _, cells, label in rows for cell in cells if cell.isdecimal() and cell not in by_name}
    return [_look_up(name, by_name, path) for name in names]


def _keys(name: str) -> list[str]:
    path = PurePosixPath(name.replace("\\", "/").casefold())
    return [*("/".join(path.parts[start:]) for start in range(len(path.parts))), path.stem]


def _look_up(name: str, by_name: dict[str, int], path: Path) -> int:
    label = next((by_name[key] for key in _keys(name) if key in by_name), None)
    if label is None:
        raise InputError(f"there is no label for '{name}'", str(path), "add a line for it")
    if label < 0:
        raise InputError(f"'{name}' has two different labels", f"{path}:{-label}", "keep one")
    return label


def _counted(labels: list[int], samples: Samples, path: Path) -> list[int]:
    if len(labels) != samples.rows:
        raise InputError(f"there are {len(labels)} labels for {samples.rows} samples", str(path), _FIX)
    return labels


def _labelled_rows(path: Path) -> list[tuple[int, list[str], int]]:
    """Line number, other cells and label of each row. Titles and a heading may stand above the first."""
    lines = read_text(path, "labels file", MAX_BYTES).split("\n")
    sample = [line for line in lines if line.strip()][-50:]
    delimiter = max("\t;,|", key=lambda mark: sum(mark in line for line in sample))
    delimited = 2 * sum(delimiter in line for line in sample) > len(sample)
    column: int | None = None
    rows: list[tuple[int, list[str], int]] = []
    for number, line in enumerate(lines, 1):
        cells = _cells(line, delimiter if delimited else None, f"{path}:{number}")
        if not any(cells) or cells[0].startswith("#"):
            continue
        numeric = [index for index, cell in enumerate(cells) if _class_number(cell) is not None]
        headings = [index for index, cell in enumerate(cells) if cell.casefold() in _LABEL_HEADINGS]
        if not rows and column is None and (headings or not numeric):
            column = headings[0] if headings else column
            continue
        position = column if column is not None else numeric[-1] if numeric else -1
        label = _class_number(cells[position]) if position in numeric else None
        if label is None:
            raise InputError(f"no class number in '{line.strip()[:80]}'", f"{path}:{number}", _FIX)
        rows.append((number, [cell for index, cell in enumerate(cells) if index != position and cell], label))
    if not rows:
        raise InputError("the file holds no class numbers", str(path), _FIX)
    return rows


def _class_number(cell: str) -> int | None:
    """Also as spreadsheets and numpy.savetxt write whole numbers."""
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else 0.5
    return int(number) if number.is_integer() else None


def _cells(line: str, delimiter: str | None, place: str) -> list[str]:
    try:
        cells = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if delimiter
            else line.rsplit(None, 1)
        )
    except csv.Error as error:
        raise InputError(f"cannot read the line: {error}", place, _FIX) from None
    return [cell.strip().strip("\"'\u200b") for cell in cells]
