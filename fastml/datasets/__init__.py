"""Data set loaders and generators."""

from fastml._core.public_api import set_public_module as _set_public_module
from fastml.datasets._agrawal import make_agrawal
from fastml.datasets._digit_files import load_digit_files
from fastml.datasets._idx import load_idx

__all__ = ["load_digit_files", "load_idx", "make_agrawal"]

_set_public_module(__name__)
