"""Validation of scalar parameters."""

from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


class InvalidTypeError(TypeError, ValueError):
    """A parameter of the wrong type. Programs written for scikit-learn catch it as either base class."""


def check_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `minimum`."""
    if type(value) is not int and (not isinstance(value, Integral) or isinstance(value, bool)):
        raise InvalidTypeError(f"{name} must be an integer; got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}.")
    return int(value)


def check_number(name: str, value: Any, *, allow_zero: bool) -> float:
    """Return `value` as a float, or raise unless it is positive, or zero with `allow_zero`."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise InvalidTypeError(f"{name} must be a number; got {value!r}.")
    if not (float(value) > 0 or (allow_zero and value == 0)):
        raise ValueError(f"{name} must be {'at least' if allow_zero else 'greater than'} 0; got {value}.")
    return float(value)


def check_bool(name: str, value: Any) -> None:
    """Raise unless `value` is a Python or numpy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{name} must be True or False; got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[str | None]) -> None:
    """Raise unless `value` is one of `choices`."""
    if not ((value is None or isinstance(value, str)) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_n_jobs(n_jobs: Any) -> int | None:
    """Return `n_jobs` as an int or None, or raise unless it is None or a nonzero integer."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InvalidTypeError(f"n_jobs must be None or a nonzero integer; got {n_jobs!r}.")
    return None if n_jobs is None else int(n_jobs)
