"""Approximate search by an inverted-file (IVF) index: a query scans only the lists of its nearest centers."""

from fastml._search.ivf.index import IVFFlatIndex, IVFIndex, IVFQuantizedIndex
from fastml._search.ivf.list_assignment import ListAssignment
from fastml._search.ivf.tuning import Tuner, reserve_self_match
from fastml._search.ivf.validation_set import ValidationSet

__all__ = [
    "IVFFlatIndex",
    "IVFIndex",
    "IVFQuantizedIndex",
    "ListAssignment",
    "Tuner",
    "ValidationSet",
    "reserve_self_match",
]
