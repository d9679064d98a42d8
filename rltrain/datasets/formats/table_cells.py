"""Turns the cells of a table into numbers, however they are spelled."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rltrain.core.errors import InputError
from rltrain.datasets.formats.table_files import TableRows

_WORDS = {"true": "1", "yes": "1", "t": "1", "y": "1", "false": "0", "no": "0", "f": "0", "n": "0"}
_OTHER_MARK = {".": ",", ",": "."}
_TIME = r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,9})?)?(?P<zone>Z|[+-]\d\d:?\d\d)?)?"


class CellReader:
    """Reads the batches of one file. ``decimal`` is the mark before a fraction, or None to let the cells show it."""

    def __init__(self, file: Path, decimal: str | None) -> None:
        self.file, self._decimal = file, decimal
        self._lengths: dict[tuple[str, int], int] = {}  # of the lists in a column, at each depth

    def begin(self, rows: TableRows, numeric: list[str]) -> None:
        """Take the next batch, of which the ``numeric`` columns hold numbers."""
        self._rows, self._cells = rows.numbers, {name: _decoded(cells) for name, cells in rows.cells.items()}
        texts = {name: cells for name in numeric if _is_text(cells := self._cells[name]) and not _holds(cells, "[")}
        if self._decimal is None and any(_holds(cells, ",") for cells in texts.values()):
            self._decimal = self._choose_mark(texts, rows.separator)
        elif self._decimal is None and any(_holds(cells, ".") for cells in texts.values()):
            self._decimal = "."

    def numbers(self, name: str) -> np.ndarray:
        """A row for each cell, with the shape of a cell that is a list. NaN stands for a blank."""
        cells, decimal = self._cells[name], self._decimal or "."
        if _is_text(cells) and ((name, 0) in self._lengths or _holds(cells, "[")):  # as Python and numpy print a vector
            inner = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_trim(cells, "[]"), ",", " "))
            cells, decimal = pc.utf8_split_whitespace(_blank_as_null(inner)), "."
        return self._numbers(name, cells, self._rows, decimal, depth=0)

    def times(self, name: str) -> np.ndarray:
        """Numbers that are in the order of the cells, which may be dates too."""
        cells = self._cells[name]
        if _is_text(cells) and (first := re.fullmatch(_TIME, cells[0].as_py() or "")):
            self.require(name, _matches(cells, _TIME), "a time like 2024-01-31 13:00:00")
            try:
                cells = cells.cast(pa.timestamp("ns", first["zone"] and "UTC"))
            except pa.ArrowInvalid as error:
                raise InputError(f"{self.file}: column '{name}' holds no times of one kind. {error}") from None
        if not pa.types.is_temporal(cells.type):
            return self.numbers(name)
        self.require(name, np.asarray(cells.is_valid()), "a time")
        return np.asarray(cells.view(pa.int64() if cells.type.bit_width == 64 else pa.int32()))

    def labels(self, name: str) -> tuple[list[str], np.ndarray]:
        """The different values as text, and the place of each cell among them."""
        coded = self._cells[name].dictionary_encode(null_encoding="encode")
        values = ["" if value is None or value != value else str(value) for value in coded.dictionary.to_pylist()]
        places = np.asarray(coded.indices)
        self.require(name, np.array(list(map(bool, values)))[places], "the episode's name or number")
        return [re.sub(r"^(\d+)[.,]0*$", r"\1", value) for value in values], places

    def require(self, name: str, is_good: np.ndarray, wanted: str) -> None:
        """``is_good`` has a row for each cell."""
        if not is_good.all():
            place = int(is_good.reshape(len(is_good), -1).all(1).argmin())
            raise self._error(name, self._rows[place], self._cells[name][place].as_py(), f"where {wanted} is needed")

    def _error(self, name: str, row: int, cell: Any, fault: str) -> InputError:
        found = "is blank" if cell in ("", None) else f"holds {cell!r:.60}"
        return InputError(f"{self.file}: row {row:,}, column '{name}' {found}, {fault}.")

    def _choose_mark(self, texts: dict[str, Any], separator: str) -> str:
        """12,5 and 1.234,5 show it, while 1,234 may be one and a bit or over a thousand."""
        fits = {mark: [_matches(cells, _number(mark)) for cells in texts.values()] for mark in _OTHER_MARK}
        counts = {mark: int(np.sum(np.greater(fits[mark], fits[other]))) for mark, other in _OTHER_MARK.items()}
        if any(counts.values()) or separator == ";":  # the cells of the rarer kind are then refused
            return "." if counts["."] > counts[","] else ","
        for name, cells in texts.items():
            for place in np.flatnonzero(_matches(cells, r".?\d+,\d{3}"))[:1].tolist():
                fault = "whose comma may mark decimals or thousands. Set dataset.decimal to comma or point"
                raise self._error(name, self._rows[place], cells[place].as_py(), fault)
        return "."

    def _numbers(self, name: str, cells: Any, rows: np.ndarray, decimal: str, depth: int) -> np.ndarray:
        kind = cells.type
        if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            return self._lists(name, cells, rows, decimal, depth)
        if _is_text(cells):
            cells = self._parse(name, cells, rows, decimal)
        elif pa.types.is_decimal(kind) or pa.types.is_null(kind) or pa.types.is_boolean(kind):
            cells = cells.cast(pa.float64())
        elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            raise InputError(f"{self.file}: column '{name}' holds {kind}, where numbers or lists of them are needed.")
        return np.asarray(cells)

    def _lists(self, name: str, cells: Any, rows: np.ndarray, decimal: str, depth: int) -> np.ndarray:
        lengths = np.asarray(pc.list_value_length(cells).fill_null(0))
        filled = lengths > 0
        length = self._lengths.setdefault((name, depth), int(lengths[filled.argmax()]) if len(cells) else 0) or 1
        for place in np.flatnonzero(filled & (lengths != length))[:1].tolist():
            raise InputError(
                f"{self.file}: row {rows[place]:,}, column '{name}' holds a list of {lengths[place]}, "
                f"and the rows before it lists of {length}."
            )
        values = self._numbers(name, cells.flatten(), rows[filled].repeat(length), decimal, depth + 1)
        values = values.reshape(-1, length, *values.shape[1:])
        if filled.all():
            return values
        padded = np.full((len(cells), *values.shape[1:]), np.nan)
        padded[filled] = values
        return padded

    def _parse(self, name: str, cells: Any, rows: np.ndarray, decimal: str) -> Any:
        text, thousands = _blank_as_null(cells), _OTHER_MARK[decimal]
        if decimal == "." or not _holds(text, "."):
            try:  # most files need no more
                return (text if decimal == "." else pc.replace_substring(text, ",", ".")).cast(pa.float64())
            except pa.ArrowInvalid:
                pass
        coded = text.dictionary_encode()  # a column of flags has few different cells
        text = pc.utf8_lower(coded.dictionary)
        text = pc.coalesce(pc.take(list(_WORDS.values()), pc.index_in(text, pa.array(list(_WORDS)))), text)
        if not (is_number := _matches(text, f"{_number(decimal)}|nan")).all():
            cell = coded.dictionary[int(is_number.argmin())]
            wanted = "a number" + f" with '{decimal}' before its decimals" * (thousands in cell.as_py())
            raise self._error(name, rows[cells.index(cell).as_py()], cell.as_py(), f"where {wanted} is needed")
        text = pc.replace_substring_regex(text, rf"[{thousands}'\pZ]", "")
        text = pc.replace_substring(pc.replace_substring(text, "\N{MINUS SIGN}", "-"), ",", ".")
        return text.cast(pa.float64()).take(coded.indices)


def _number(decimal: str) -> str:
    """The pattern of a number, whose thousands may be set apart."""
    whole = rf"[1-9]\d{{0,2}}([{_OTHER_MARK[decimal]}'\pZ]\d{{3}})+|\d+"
    return rf"[-+\x{{2212}}]?(({whole})([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+\x{{2212}}]?\d+)?"


def _matches(cells: Any, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(cells, f"^({pattern})$").fill_null(False))


def _holds(cells: Any, character: str) -> bool:
    """Searches all the text at once, which is many times as fast as cell by cell."""
    _, offsets, text = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return bool(stop > start and (np.frombuffer(text, np.uint8)[start:stop] == ord(character)).any())


def _blank_as_null(cells: Any) -> Any:
    blank = pc.equal(pc.binary_length(cells), 0)
    return pc.if_else(blank, None, cells) if blank.true_count else cells


def _decoded(cells: Any) -> Any:
    """Parquet has several ways to hold the same values."""
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    return cells.cast(pa.string()) if cells.type in (pa.large_string(), pa.string_view()) else cells


def _is_text(cells: Any) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))
