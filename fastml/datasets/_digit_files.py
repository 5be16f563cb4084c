"""A loader for directories of binary images, each stored as a text file with a grid of 0 and 1."""

import os
import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_FILE_NAME_PATTERN = re.compile(r"(?P<label>[^.].*)_(?P<number>[^_]+)\.txt", re.IGNORECASE)
# Any 18 digits fit in int64.
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,18}")
_SEPARATORS = ' \t,;|"\N{NO-BREAK SPACE}'
_SEPARATOR_DELETION_TABLE = str.maketrans("", "", _SEPARATORS)


class _DigitFile(NamedTuple):
    """A file named `<label>_<number>.txt`."""

    label: str
    number: str
    path: str


def load_digit_files(folder: str | os.PathLike[str]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Load a directory of `<label>_<number>.txt` files, each of which contains a grid of 0 and 1.

    Files must be UTF-8 or ASCII. Any line ending is accepted. A byte order mark, blank lines, and spaces, tabs,
    commas, semicolons, vertical bars or double quotes between the digits are ignored. Hidden files and files with other
    names are skipped, as is a file such as `read_me.txt`, which has neither an integer `<number>` nor a valid grid.

    Parameters
    ----------
    folder : str or path-like
        The directory that contains the files. Subdirectories are not searched.

    Returns
    -------
    X : uint8 ndarray of shape (n_files, height * width)
        One flattened grid per row, sorted by (label, number). Integers in either field are compared numerically.
    y : ndarray of shape (n_files,)
        The labels: integers if all of them are integers, and otherwise strings.

    Raises
    ------
    ValueError
        If no file matches, or if a grid is ragged, contains another character, or differs in shape from the others.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from fastml.datasets import load_digit_files
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = pathlib.Path(directory, "7_0.txt").write_text("11\\n01\\n")
    ...     load_digit_files(directory)
    (array([[1, 1, 0, 1]], dtype=uint8), array([7]))
    """
    files = _list_digit_files(folder)
    if not files:
        raise ValueError(f"folder must contain a file named <label>_<number>.txt; got none in {os.fspath(folder)}.")
    grids, shapes = zip(*(_read_grid(file.path) for file in files), strict=True)
    expected_shape = Counter(shapes).most_common(1)[0][0]
    for file, shape in zip(files, shapes, strict=True):
        if shape != expected_shape:
            raise ValueError(
                f"{file.path}: the grid must have {expected_shape[0]} lines of {expected_shape[1]} digits, "
                f"as in the other files; got {shape[0]} of {shape[1]}."
            )
    X = np.frombuffer(b"".join(grids), np.uint8).reshape(len(files), -1) - np.uint8(ord("0"))
    labels = [file.label for file in files]
    if all(map(_INTEGER_PATTERN.fullmatch, set(labels))):
        return X, np.array([int(label) for label in labels])
    return X, np.array(labels)


def _list_digit_files(directory: str | os.PathLike[str]) -> list[_DigitFile]:
    """Return the files to load from `directory`, sorted by (label, number)."""
    with os.scandir(directory) as entries:
        files = [
            _DigitFile(match["label"], match["number"], entry.path)
            for entry in entries
            if (match := _FILE_NAME_PATTERN.fullmatch(entry.name)) and not entry.is_dir()
        ]
    files = [file for file in files if _INTEGER_PATTERN.fullmatch(file.number) or _is_grid_file(file.path)]
    return sorted(files, key=lambda file: (_make_sort_key(file.label), _make_sort_key(file.number), file.path))


def _make_sort_key(text: str) -> tuple[bool, int | str]:
    """Return a key that sorts integers numerically, and before all other `text`."""
    return (False, int(text)) if _INTEGER_PATTERN.fullmatch(text) else (True, text)


def _is_grid_file(path: str) -> bool:
    """Return whether the file at `path` contains a valid grid."""
    try:
        _read_grid(path)
    except ValueError:
        return False
    return True


def _read_grid(path: str) -> tuple[bytes, tuple[int, int]]:
    """Return the ASCII digits of the grid at `path` in row-major order, and its (height, width)."""
    with open(path, "rb", buffering=0) as file:
        content = file.read()
    try:
        lines = content.decode("utf-8-sig").translate(_SEPARATOR_DELETION_TABLE).splitlines()
    except UnicodeDecodeError as error:
        # The appended byte replaces the invalid one, so that its line is counted even if it starts there.
        line_number = len((error.object[: error.start] + b".").splitlines())
        raise ValueError(
            f"{path}, line {line_number}: the file must be UTF-8 text; got byte {error.object[error.start]:#04x}."
        ) from None
    digits = "".join(lines).encode()
    line_lengths = set(map(len, lines)) - {0}
    invalid_characters = digits.translate(None, b"01")
    if len(line_lengths) != 1 or invalid_characters:
        raise ValueError(_describe_first_error(path, lines))
    width = line_lengths.pop()
    return digits, (len(digits) // width, width)


def _describe_first_error(path: str, lines: list[str]) -> str:
    """Return the error message for the invalid grid `lines`, which were read from `path`."""
    for line_number, line in enumerate(lines, 1):
        invalid_characters = line.strip("01")
        if invalid_characters:
            return f"{path}, line {line_number}: each digit must be 0 or 1; got {invalid_characters[0]!r}."
    length_counts = Counter(len(line) for line in lines if line)
    if not length_counts:
        return f"{path}: the file must contain a grid; got no digits."
    expected_length = length_counts.most_common(1)[0][0]
    line_number, line = next(
        (line_number, line) for line_number, line in enumerate(lines, 1) if len(line) not in (0, expected_length)
    )
    return f"{path}, line {line_number}: each line must have {expected_length} digits; got {len(line)}."
