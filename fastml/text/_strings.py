"""Validation of input texts, and storage of many strings in two plain arrays."""

from collections.abc import Iterable, Mapping, Sequence, Set

import numpy as np
from scipy.sparse import issparse

from fastml._core.typing import Array, ArrayLike, IndexArray

# The concatenated UTF-8 bytes of n strings, and their n + 1 offsets.
type PackedStrings = tuple[Array, IndexArray]

_ERROR_HINTS: dict[type, str] = {bytes: "Decode it first", list: "Join its parts first", tuple: "Join its parts first"}
_DEFAULT_ERROR_HINT = "For a missing text, pass an empty string"


def check_texts(X: ArrayLike) -> list[str]:
    """Return `X` as a list, or raise unless it is a nonempty, ordered iterable or a single column of strings."""
    if isinstance(X, str | bytes):
        raise TypeError("X must be a list of texts; got one string. For a single text, pass [text].")
    if issparse(X):
        raise TypeError("X must be a list of texts; got a sparse matrix. For numeric rows, use GuidedLRCClassifier.")
    shape = getattr(X, "shape", ())
    if len(shape) > 1:
        if shape[1:] != (1,):
            raise ValueError(f"X must be one column of texts; got shape {shape}. Pass only the text column.")
        X = np.asarray(X, object)[:, 0]
    if not isinstance(X, Iterable) or isinstance(X, Mapping | Set):
        raise TypeError(f"X must be a list of texts; got {type(X).__name__}.")
    texts = list(X)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            hint = _ERROR_HINTS.get(type(text), _DEFAULT_ERROR_HINT)
            raise TypeError(f"X[{index}] must be a string; got {text!r:.40}, of type {type(text).__name__}. {hint}.")
    if not texts:
        raise ValueError("X must contain at least one text; got no texts.")
    return texts


def pack_strings(strings: Sequence[str]) -> PackedStrings:
    """Return the concatenated UTF-8 bytes of `strings`, and their offsets. Lone surrogates are preserved."""
    encoded = [string.encode(errors="surrogatepass") for string in strings]
    return np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([0, *map(len, encoded)])


def unpack_strings(packed: PackedStrings, indices: IndexArray) -> list[str]:
    """Return the strings at `indices` in the result of `pack_strings`."""
    utf8_bytes, offsets = packed
    buffer = np.ascontiguousarray(utf8_bytes).data
    spans = zip(offsets[indices].tolist(), offsets[indices + 1].tolist(), strict=True)
    return [str(buffer[start:stop], "utf-8", "surrogatepass") for start, stop in spans]
