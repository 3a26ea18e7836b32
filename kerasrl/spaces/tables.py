"""The spaces of a table of decisions, which know its columns' names and its labels, and the reading of one column.

pandas, Polars and Arrow all hand a column to `numpy.asarray`, so none of them is imported.
"""

import collections
import numbers
import re
import unicodedata
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

# Each gets an input of the networks to itself.
MOST_LABELS = 1_000
# Text becomes Python objects, so it is read in parts.
_ROWS_AT_ONCE = 1 << 16
# As in "1,234.50", "1 234,5", "(12)", "$5", "12 %" and "3e-4".
_LOOKS_LIKE_NUMBER = re.compile(
    r"[-+\u2212(']?\s?[$€£¥]?\s?[-+]?[.,]?\d[\d\s.,'\u2019]*(e[-+]?\d+)?\s?[$€£¥%)-]?", re.IGNORECASE
)


class Distinct(NamedTuple):
    """A column as its values in sorted order, and each row's position among them, which is -1 where it is missing."""

    values: list[Any]
    codes: np.ndarray


class Columns(spaces.Box):
    """A row of a table as one vector: each number, or the position of a category's label. NaN is a missing value.

    Args:
        labels: Of each column that holds categories.
        gaps: The columns in which values were missing. Networks are told when one of those is.
    """

    def __init__(self, names: Sequence[str], labels: Mapping[str, Sequence[Any]], gaps: Sequence[str]) -> None:
        super().__init__(-np.inf, np.inf, (len(names),), np.float32)
        self.names, self.gaps = list(names), list(gaps)
        self.labels = {name: list(values) for name, values in labels.items()}

    def __repr__(self) -> str:
        return f"Columns({', '.join(self.names)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columns) and (self.names, self.labels) == (other.names, other.labels)

    @property
    def coded_width(self) -> int:
        return len(self.names) - len(self.labels) + len(self.gaps) + sum(map(len, self.labels.values()))

    def read(self, raw: Any) -> Any:
        """Vectors from a table, from one row by name, or from a list of such rows. Vectors stay as they are."""
        if isinstance(raw, list | tuple) and raw and all(isinstance(row, Mapping) for row in raw):
            raw = {name: [column(row, name) for row in raw] for name in self.names}
        if column_names(raw) is None:
            return raw
        is_row = np.ndim(first := column(raw, self.names[0])) == 0
        vectors = np.empty((1 if is_row else len(first), len(self.names)), np.float32)
        for index, name in enumerate(self.names):
            values = [column(raw, name)] if is_row else column(raw, name)
            if len(values) != len(vectors):
                raise ValueError(f'Expected {len(vectors):,} rows in the column "{name}". Received: {len(values):,}.')
            vectors[:, index] = (
                self._codes(name, distinct(name, values)) if name in self.labels else as_numbers(name, values)
            )
        return vectors[0] if is_row else vectors

    def recode(self, vectors: np.ndarray, theirs: "Columns") -> np.ndarray:
        """From the vectors of another table, which may have more columns, and other labels."""
        if self == theirs:
            return vectors
        by_name = dict(zip(theirs.names, vectors.T))
        ours = np.empty((len(vectors), len(self.names)), np.float32)
        for index, name in enumerate(self.names):
            values = column(by_name, name)
            if name in theirs.labels:
                found = Distinct(theirs.labels[name], np.nan_to_num(values, nan=-1).astype(int))
                values = self._codes(name, found) if name in self.labels else _numbers_of(name, found)
            elif name in self.labels:
                values = self._codes(name, distinct(name, values))
            ours[:, index] = values
        return ours

    def _codes(self, name: str, found: Distinct) -> np.ndarray:
        """A label that was never seen is missing. One of another kind is a mistake."""
        known = {label: code for code, label in enumerate(self.labels[name])}
        found = _as_labels(found)
        for code, value in enumerate(found.values):
            if isinstance(value, str) != isinstance(example := self.labels[name][0], str):
                raise bad_cell(name, found.codes == code, repr(value), f"Expected a label such as {example!r}.")
        return np.array([*(known.get(value, np.nan) for value in found.values), np.nan], np.float32)[found.codes]


class Labels(spaces.Discrete):
    """A choice among named actions.

    Args:
        ordered: Whether the user listed them, so that their positions may stand for an environment's actions.
    """

    def __init__(self, labels: Sequence[Any], ordered: bool) -> None:
        super().__init__(len(labels))
        self.labels, self.ordered = list(labels), ordered

    def __repr__(self) -> str:
        return f"Labels({self.labels})"

    def __eq__(self, other: object) -> bool:
        """Also to a Discrete whose numbers are known to stand for these labels."""
        if isinstance(other, Labels) or not isinstance(other, spaces.Discrete):
            return isinstance(other, Labels) and self.labels == other.labels
        return bool(self.n == other.n) and (self.ordered or self.labels == list(other.start + np.arange(other.n)))

    def positions(self, name: str, found: Distinct) -> np.ndarray:
        known = {label: code for code, label in enumerate(self.labels)}
        codes = np.array([*(known.get(value, -1) for value in found.values), -1], np.int32)[found.codes]
        if (wrong := codes < 0).any():
            value = [*found.values, None][found.codes[wrong.argmax()]]
            raise bad_cell(name, wrong, "no value" if value is None else repr(value), f"Expected one of {self.labels}.")
        return codes


def column_names(table: Any) -> list[Hashable] | None:
    """None for what is neither a table nor a row by name."""
    if hasattr(table, "keys"):
        return list(table.keys())
    names = getattr(table, "column_names", getattr(table, "columns", None))
    return None if names is None else list(names)


def column(table: Any, name: str) -> Any:
    names = column_names(table) or []
    if (count := names.count(name)) != 1:
        problem = f"{count} columns" if count else "no column"
        raise ValueError(f'The table has {problem} named "{name}". Its columns are {names!r:.400}.')
    return table[name]


def bad_cell(name: str, wrong: np.ndarray, what: str, fix: str) -> ValueError:
    return ValueError(f'The column "{name}" has {what} in row {int(wrong.argmax()):,}, counted from 0. {fix}')


def is_categorical(values: Any) -> bool:
    """Whether its own library holds it as categories."""
    return (
        str(getattr(values, "dtype", getattr(values, "type", ""))).lower().startswith(("categor", "enum", "dictionary"))
    )


def distinct(name: str, values: Any) -> Distinct:
    """Text loses the spaces around it, and then counts as missing if it is empty."""
    if _kind(name, values) != "O":
        array = np.asarray(values)
        found, codes = np.unique(array, return_inverse=True)
        codes[array != array] = -1
        found = found[found == found]
        return Distinct(list(found) if array.dtype.kind in "mM" else found.tolist(), codes.astype(np.int32))
    seen: dict[Any, int] = collections.defaultdict(lambda: len(seen))
    try:
        parts = [np.fromiter(map(seen.__getitem__, part.tolist()), np.int32, len(part)) for part in _parts(values)]
    except TypeError as error:
        raise ValueError(
            f'Expected one value in each cell of the column "{name}". Give each a column of its own.'
        ) from error
    cleaned, codes = list(map(_cleaned, seen)), np.concatenate(parts)
    present = set(cleaned) - {None}
    if len({isinstance(value, str) for value in present}) > 1:
        wrong = np.array([isinstance(value, str) for value in cleaned])[codes]
        fix = "Other rows hold no text. Give the column one type, and leave missing values empty."
        raise bad_cell(name, wrong, f"the text {cleaned[codes[wrong.argmax()]]!r}", fix)
    ranks = {value: rank for rank, value in enumerate(sorted(present))}
    return Distinct(list(ranks), np.array([ranks.get(value, -1) for value in cleaned], np.int32)[codes])


def as_numbers(name: str, values: Any) -> np.ndarray:
    """Floats, with NaN where a value is missing. Booleans are 0 and 1."""
    if (kind := _kind(name, values)) in "mM":
        raise ValueError(f'The column "{name}" holds times. Make numbers of them, such as the hour, or the days since.')
    array = _numbers_of(name, distinct(name, values)) if kind == "O" else np.asarray(values)
    if array.dtype.kind == "f" and (wrong := np.abs(array) > 3e38).any():
        raise bad_cell(name, wrong, str(array[wrong.argmax()]), "Expected a finite number, or a missing value.")
    return array if array.dtype.kind == "f" else array.astype(np.float64)


def numbers_or_labels(name: str, values: Any) -> np.ndarray | Distinct:
    """Text is a category, and so is whatever the table's library holds as one."""
    if not is_categorical(values) and _kind(name, values) != "O":
        return as_numbers(name, values)
    found = distinct(name, values)
    if not found.values or not (is_categorical(values) or isinstance(found.values[0], str)):
        return _numbers_of(name, found)
    if not is_categorical(values):
        _refuse_numbers_as_text(name, found)
    found = _as_labels(found)
    if len(found.values) > MOST_LABELS:
        raise ValueError(
            f'The column "{name}" has {len(found.values):,} different values, such as {found.values[0]!r}, and a '
            f"category may have {MOST_LABELS:,}. Leave out ids, make numbers of dates, and group the rare labels."
        )
    spellings: dict[str, Any] = {}
    for code, value in enumerate(found.values if not is_categorical(values) else ()):
        if (other := spellings.setdefault(_spelling(value), value)) != value:
            fix = f'Another row has {other!r}. Spell them alike, or else give the column the type "category".'
            raise bad_cell(name, found.codes == code, ascii(value), fix)
    return found


def _spelling(label: str) -> str:
    """The same for labels that differ only in case, spacing, Unicode form or a full stop."""
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).rstrip(".\0")


def _as_labels(found: Distinct) -> Distinct:
    """Such as files can hold. The bins from `pandas.cut`, for one, become text."""
    return found._replace(values=[value if isinstance(value, int | float) else str(value) for value in found.values])


def _refuse_numbers_as_text(name: str, found: Distinct) -> None:
    """One stray cell, or a decimal comma, makes a reader of files give up on a whole column of numbers."""
    is_number = np.array([*(bool(_LOOKS_LIKE_NUMBER.fullmatch(value)) for value in found.values), False])
    if 2 * is_number.sum() > len(found.values):
        stray = ~is_number[found.codes] & (found.codes >= 0)
        wrong = stray if stray.any() else found.codes >= 0
        raise bad_cell(
            name,
            wrong,
            f"the text {found.values[found.codes[wrong.argmax()]]!r}",
            "It looks like numbers that were read as text. Convert them, as with `pandas.to_numeric`, or with "
            '`decimal`, `thousands` and `na_values` in `read_csv`. For codes, give the column the type "category".',
        )


def _numbers_of(name: str, found: Distinct) -> np.ndarray:
    if found.values and not isinstance(found.values[0], numbers.Number):
        if isinstance(found.values[0], str):
            _refuse_numbers_as_text(name, found)
        wrong = found.codes >= 0
        raise bad_cell(name, wrong, repr(found.values[found.codes[wrong.argmax()]]), "Expected a number.")
    return np.array([*found.values, np.nan], np.float64)[found.codes]


def _kind(name: str, values: Any) -> str:
    """NumPy's letter for the column's type, with "O" for text, and for whatever else needs a look at each value."""
    if isinstance(values, list | tuple):
        return "f" if all(type(value) in (int, float) for value in values) else "O"
    first = next(_parts(values), np.zeros(0))
    if first.ndim != 1:
        raise ValueError(f'Expected one value in each cell of the column "{name}". Give each a column of its own.')
    # Booleans turn into objects only in a part where one is missing.
    return first.dtype.kind if first.dtype.kind in "iufmM" else "O"


def _parts(values: Any) -> Iterator[np.ndarray]:
    rows = getattr(values, "iloc", values)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        part = rows[start : start + _ROWS_AT_ONCE]
        yield np.fromiter(part, object, len(part)) if isinstance(part, list | tuple) else np.asarray(part)


def _cleaned(value: Any) -> Any:
    """None for each library's missing value."""
    if isinstance(value, bytes | str):
        return (value.decode() if isinstance(value, bytes) else str(value)).strip() or None
    if value is None or str(value) in ("nan", "NaN", "<NA>", "NaT"):
        return None
    return value.item() if isinstance(value, np.number | np.bool_) else value
