"""Finds the named columns in a CSV or Parquet file, and reads their cells a batch of rows at a time."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from rltrain.core.errors import InputError, suggest

_PARQUET = (".parquet", ".parq", ".pq")
SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz", *_PARQUET)  # of the files that are read from a folder

_SEPARATORS = ",;\t| "
_PADDING = ' \t\r\n"\xa0'
_HEAD_LINES = 200  # among which the header is looked for
_BATCH_BYTES = 2**22


class TableRows(NamedTuple):
    numbers: np.ndarray  # counted from 1, as the file's user sees them
    cells: dict[str, Any]  # an Arrow array for each column that was asked for and found
    separator: str = ""


def read_rows(file: Path, needed: Sequence[str], optional: Collection[str], encoding: str) -> Iterator[TableRows]:
    try:
        if file.suffix.lower() in _PARQUET:
            yield from _read_parquet(file, needed, optional)
        else:
            yield from _read_text(file, needed, optional, encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"Cannot read {file} with dataset.encoding={encoding}: {error}.") from None
    except (OSError, csv.Error, pa.ArrowException) as error:
        fix = " Set dataset.encoding, such as cp1252." * ("UTF8" in str(error))
        raise InputError(f"Cannot read {file}: {str(error).rstrip('.')}.{fix}") from None


def _read_parquet(file: Path, needed: Sequence[str], optional: Collection[str]) -> Iterator[TableRows]:
    with pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=_BATCH_BYTES) as table:
        header, first = table.schema_arrow.names, 1
        names = {name: header[place] for name, place in _places(file, header, needed, optional).items()}
        group = table.metadata.row_group(0) if table.metadata.num_rows else None
        values = sum(group.column(place).num_values for place in range(group.num_columns)) if group else 1
        size = 1 + _BATCH_BYTES // 8 * (group.num_rows if group else 0) // max(1, values)  # a row may hold an image
        for batch in table.iter_batches(size, columns=list(set(names.values())), use_threads=False):
            yield TableRows(np.arange(len(batch)) + first, {name: batch[own] for name, own in names.items()})
            first += len(batch)


def _read_text(file: Path, needed: Sequence[str], optional: Collection[str], encoding: str) -> Iterator[TableRows]:
    with io.TextIOWrapper(pa.input_stream(file), encoding, errors="replace") as text:
        head = [line.lstrip("\ufeff").removeprefix("# ") for line in islice(text, _HEAD_LINES)]
    separator, above, header = _find_header(head, needed)
    if "\0" in "".join(header):
        raise InputError(f"{file} is no {encoding} text. Save it as CSV or Parquet, or set dataset.encoding.")
    places = _places(file, header, needed, optional)
    first_row = next((row for row in csv.reader(head[above:], delimiter=separator) if "".join(row).strip()), None)
    if first_row is None and len(head) < _HEAD_LINES:
        return
    width = len(header)
    if first_row and not "".join([*first_row[width:], *header[len(first_row) :]]).strip():
        width = len(first_row)  # a separator ends the rows but not the header, or the other way round
    skipped, ragged = list[int](), list[Any]()

    def judge(row: Any) -> str:
        if row.text.strip(_PADDING + separator):
            ragged.append(row)
            return "error"
        skipped.append(row.number)
        return "skip"

    kinds = {str(place): pa.string() if place in places.values() else pa.binary() for place in range(width)}
    options = (
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BATCH_BYTES, skip_rows=above, column_names=list(kinds), encoding=encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=judge
        ),
        pyarrow.csv.ConvertOptions(column_types=kinds),
    )
    try:
        with pyarrow.csv.open_csv(file, *options) as batches:
            last = above
            for batch in filter(len, batches):
                ahead = [number for number in skipped if number > last]
                numbers = np.setdiff1d(np.arange(len(batch) + len(ahead)) + last + 1, ahead, True)[: len(batch)]
                last, filled = numbers[-1], ~_are_empty(batch)
                cells = {name: pc.utf8_trim(batch[place], _PADDING).filter(filled) for name, place in places.items()}
                yield TableRows(numbers[filled], cells, separator)
    except pa.ArrowInvalid:
        for row in ragged:
            raise InputError(
                f"{file}: row {row.number:,} has {row.actual_columns} cells, where {width} are needed. "
                f"Mend or remove it: {row.text!r:.80}"
            ) from None
        raise


def _are_empty(batch: Any) -> np.ndarray:
    """For each row, whether all its cells are, also those of the columns that are not read."""
    empty = np.ones(len(batch), bool)
    for column in batch.columns:
        if empty.any():
            empty &= np.asarray(pc.match_substring_regex(column, r'^[\s"]*$'))
    return empty


def _find_header(lines: list[str], names: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, last line and cells of the first row that holds the most of these names."""
    wanted, found = set(map(_plain, names)), []
    for separator in _SEPARATORS:
        rows = csv.reader(lines, delimiter=separator)
        for row in rows:
            found.append((len(wanted.intersection(map(_plain, row))), separator, rows.line_num, row))
            if found[-1][0] == len(wanted):
                return found[-1][1:]
    # For the message. Without any of the names, the header is likely the first of the widest rows.
    return max(found, key=lambda each: (each[0], each[1] != " ", len(each[3])), default=(0, ",", 0, []))[1:]


def _places(file: Path, header: Sequence[str], needed: Sequence[str], optional: Collection[str]) -> dict[str, int]:
    places, header = {}, [cell.strip(_PADDING) for cell in header]
    plain = list(map(_plain, header))
    for name in (*needed, *optional):
        exact = [place for place, cell in enumerate(header) if cell == name]
        found = exact or [place for place, cell in enumerate(plain) if cell == _plain(name)]
        if len(found) > 1:
            raise InputError(f"{file}: columns {found[0] + 1} and {found[1] + 1} are both '{name}'. Rename one.")
        if found:
            places[name] = found[0]
        elif name in needed:
            hint = suggest(name, filter(None, header)) if any(header) else "It is empty."
            hint = "Set dataset.encoding, such as cp1252." if "\ufffd" in "".join(header) else hint
            raise InputError(f"{file} has no column '{name}'. {hint:.300}")
    return places


def _plain(name: str) -> str:
    """The same for ``pos_x`` and ``Pos X``."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip(' "#')
