"""Numbers as people spell them: with either decimal mark, grouped digits, a currency or a unit."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ebml_jax.errors import UserError
from ebml_jax.tables.reading.sheet import Sheet, joined, matches, plain_name
from ebml_jax.tables.reading.values import present, sample

UNIT = r"\s?[%‰]|\s?°[a-zA-Z]?| [^\s\d+\-]\S{0,7}|[a-zµ]{2,4}(?:/[a-zA-Zµ]+)?"
LOOKS_NUMERIC = (
    r"^[\x22<>~(\p{Sc} ]*[+\-\x{2212}]?\p{Sc}?[.,]?\d[\d.,' \x{a0}\x{202f}]*([eE][+-]?\d+)?"
    rf"[ \x22%)\p{{Sc}}]*({UNIT})?$"
)
"""Also with a bound, a currency or a unit. Such a column is not simply taken for categories."""
_SPELLING = r"^[+-]?((\d+|[1-9]\d{0,2}(G\d{3})+|[1-9]\d?(G\d\d)+G\d{3})(D\d*)?|D\d+)([eE][+-]?\d+)?$"
SPELLINGS = {
    "point": _SPELLING.replace("D", r"\.").replace("G", ","),
    "comma": _SPELLING.replace("D", ",").replace("G", r"\."),
}
"""By the decimal mark. The other one may group digits."""
REWRITINGS = (
    (r"[\x{a0}\x{202f}\x{2009}]", " "),
    (r"\x{2212}", "-"),
    (r'\s*\p{Sc}\s*|^"|"$', ""),
    (r"[ '’](\d{3})", r"\1"),
    (r"^\(([\d.,]+%?)\)$", r"-\1"),
    (r"^([\d.,]+)-$", r"-\1"),
)
SPREADSHEET_ERROR = r"^#(DIV/0!|VALUE!|NUM!|REF!|NAME\?|NULL!)$"
SURELY_DECIMAL = r"\d\.\d{0,2}\s*$|\.\d{4}|\.\d*[eE]|\d{4}\.|^\s*[+-]?0?\.\d"
FIRST_ROWS = 50


class NotNumbers(UserError):
    """A column has text that is no number in any spelling."""


def read_numbers(sheet: Sheet, name: str) -> np.ndarray:
    """NaN where a value is missing."""
    values = _plain_numbers(sheet, name)
    if values is None:
        values = _spelled_numbers(sheet, name)
    sheet.refuse(name, np.isinf(values), "it must be finite, or empty")
    return values


def _plain_numbers(sheet: Sheet, name: str) -> np.ndarray | None:
    """The quick way, for cells that Arrow can cast and whose points are surely decimal."""
    cells = sheet.cells[sheet.find(name)]
    if pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type):
        return pc.cast(cells, pa.float64(), safe=False).to_numpy()
    text = pc.cast(cells, pa.string())
    for tidied in (lambda: pc.if_else(pc.equal(text, ""), None, text), lambda: present(sheet, name)):
        with contextlib.suppress(pa.ArrowInvalid):
            values = pc.cast(tidied(), pa.float64()).to_numpy()
            return None if _points_may_group(sheet, text) else values
    return None


def _points_may_group(sheet: Sheet, text: pa.ChunkedArray) -> bool:
    """Whether all the points of some file are like that of 1.234."""
    for start, end in zip((0, *sheet.ends), sheet.ends, strict=False):
        cells = text[start:end]
        if not matches(cells[:FIRST_ROWS], SURELY_DECIMAL).any():
            pointed = cells.filter(pc.match_substring(cells, "."))
            if len(pointed) and not matches(pointed, SURELY_DECIMAL).any():
                return True
    return False


def _spelled_numbers(sheet: Sheet, name: str) -> np.ndarray:
    cells = joined(present(sheet, name))
    errors = matches(cells, SPREADSHEET_ERROR)
    sheet.warn(errors, f"{name} is a spreadsheet's error, and counts as missing")
    cells = _without_unit(sheet, name, _bare(pc.if_else(errors, None, cells)))
    known = pc.is_valid(cells).to_numpy()
    fits = {mark: matches(cells, spelling) | ~known for mark, spelling in SPELLINGS.items()}
    cure = "this column holds numbers, so it must be a plain number, or empty"
    sheet.refuse(name, ~fits["point"] & ~fits["comma"], cure, NotNumbers)
    marks_of_folder = functools.cache(lambda: set().union(*map(_marks_shown, sheet.parts())))
    values = []
    for part, start, end in zip(sheet.parts(), (0, *sheet.ends), sheet.ends, strict=False):
        point, comma = (fit[start:end] for fit in fits.values())
        if not point.all() and not comma.all():
            odd = ~point if point.sum() >= comma.sum() else ~comma
            part.refuse(name, odd, "other rows have another decimal mark, so use one mark for all")
        if point.all() and comma.all():
            mark = _mark_from_elsewhere(part, name, cells[start:end], marks_of_folder)
        else:
            mark = "point" if point.all() else "comma"
        digits = pc.replace_substring(cells[start:end], "," if mark == "point" else ".", "")
        values.append(pc.cast(pc.replace_substring(digits, ",", "."), pa.float64()).to_numpy())
    return np.concatenate(values)


def _bare(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Without currencies or spaces between digits, and with a plain minus in front."""
    if not matches(cells, r"[^\d.,+\-eE]|-$").any():
        return cells
    # Only full-width digits are normalised, since 10² would become 102.
    cells = pc.if_else(matches(cells, "^[０-９．，－＋\\d.,+-]+$"), pc.utf8_normalize(cells, "NFKC"), cells)
    for pattern, replacement in REWRITINGS:
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _without_unit(sheet: Sheet, name: str, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """All cells must have the same unit, or be zero. 12% is read as 12."""
    currencies = _captured(joined(sheet.text(name)), r"(?P<found>\p{Sc})")
    if len(seen := currencies.drop_null().unique()) > 1:
        other = pc.fill_null(pc.not_equal(currencies, seen[0]), False).to_numpy()
        sheet.refuse(name, other, f"other rows are in {seen[0]}, so use one currency for all")
    units = pc.utf8_trim_whitespace(_captured(cells, rf"^[\d.,+\-eE]*\d(?P<found>{UNIT})$"))
    if units.null_count == len(units):
        return cells
    counted = pc.is_valid(cells).to_numpy() & ~matches(cells, r"^0([.,]0*)?$")
    units = pc.fill_null(units, "")
    usual = units.filter(counted).to_pandas().mode()[0]
    cure = f"other rows {f'are in {usual}' if usual else 'have no unit'}, so write them all alike"
    sheet.refuse(name, counted & pc.not_equal(units, usual).to_numpy(), cure, NotNumbers)
    sheet.reading.warn(f"{name} is read as the number before {usual!r}.")
    return pc.replace_substring_regex(cells, rf"(\d)(?:{UNIT})$", r"\1")


def _captured(cells: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.struct_field(pc.extract_regex(cells, pattern), "found")


def _mark_from_elsewhere(
    file: Sheet, name: str, cells: pa.ChunkedArray, marks_of_folder: Callable[[], set[str]]
) -> str:
    """For a column such as 1.234 and 530: by the setting, the file's other columns, or the other files."""
    origin, marked = file.sources[0], matches(cells, "[.,]")
    if not marked.any() or plain_name(name) in map(plain_name, origin.typed):
        return "point"
    if file.reading.decimal != "auto":
        return file.reading.decimal
    marks = _marks_shown(file) or marks_of_folder()
    sign = "comma" if matches(cells, ",").any() else "point"
    # Semicolons are what spreadsheets write where the comma is the decimal mark.
    usual = {";": "comma", ",": "point"}.get(origin.separator)
    if marks == {sign} or (not marks and sign == "point" and usual != "comma"):
        return sign
    # A column of codes, such as 1,2, must not make the others a thousand times too large.
    if len(marks) == 1 and sign != usual:
        file.reading.warn(f"{name} is read with a {sign} for thousands, as the other numbers suggest.")
        return min(marks)
    cure = file.reading.cure("data.decimal to point or comma", "write it as 1234 or 1.2340")
    raise file.error(name, int(marked.argmax()), f"its {sign} may mark decimals or thousands, so {cure}")


def _marks_shown(file: Sheet) -> set[str]:
    """The decimal marks of the columns of text that can be read in only one way."""
    marks = set()
    typed = set(map(plain_name, file.sources[0].typed))
    for name in file.names:
        cells = sample(file, name)
        # The point of a stored number says nothing of how its author writes.
        if not matches(cells, "," if plain_name(name) in typed else "[.,]").any():
            continue
        cells = pc.replace_substring_regex(_bare(cells), rf"^[<>]=?|(\d)(?:{UNIT})$", r"\1")
        fitting = [mark for mark, spelling in SPELLINGS.items() if matches(cells, spelling).all()]
        marks |= set(fitting) if len(fitting) == 1 else set()
    return marks
