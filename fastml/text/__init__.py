"""Representation-based text classification: a query gets the class whose documents reconstruct it best."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.text._class_neighbors import CCNDLRCClassifier, CNDLRCClassifier
from fastml.text._classifier import TextClassifier
from fastml.text._crc import CRCClassifier
from fastml.text._explanation import Explanation
from fastml.text._guided import GuidedLRCClassifier
from fastml.text._src import SRCClassifier
from fastml.text._tokens import tokenize

__all__ = [
    "CCNDLRCClassifier",
    "CNDLRCClassifier",
    "CRCClassifier",
    "Explanation",
    "GuidedLRCClassifier",
    "SRCClassifier",
    "TextClassifier",
    "tokenize",
]

_set_public_module(__name__)
