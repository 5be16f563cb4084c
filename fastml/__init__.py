"""Classic machine learning with scikit-learn's interface, compiled for speed and exact by default."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from fastml import cluster, datasets, distributed, metrics, neighbors, neural, text, tree  # noqa: F401

__version__ = "0.1.0"
# The subpackages are not listed, since `from fastml import *` must not require torch and Dask.
__all__ = ["show_config"]

_SUBPACKAGES = ("cluster", "datasets", "distributed", "metrics", "neighbors", "neural", "text", "tree")
_OPTIONAL_DEPENDENCIES = {"distributed": "dask", "neural": "torch"}


def __getattr__(name: str) -> _typing.Any:
    """Import a subpackage on first access."""
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'fastml' has no attribute {name!r}")
    return _importlib.import_module(f"fastml.{name}")


def __dir__() -> list[str]:
    """List the public names, without subpackages that cannot be imported: `help` reads every listed attribute."""
    from importlib.util import find_spec

    unavailable = {name for name, package in _OPTIONAL_DEPENDENCIES.items() if find_spec(package) is None}
    return [*__all__, *set(_SUBPACKAGES) - unavailable, "__version__"]


def show_config() -> None:
    """Print the instruction set and thread count that fastml uses, and the versions that a bug report needs.

    Examples
    --------
    >>> import fastml
    >>> fastml.show_config()  # doctest: +ELLIPSIS
    fastml ..., Python ...
    Instruction set: ...
    Threads: ...
    """
    import platform
    from importlib.metadata import version

    from fastml._core.threads import get_max_threads
    from fastml._kernels.core import simd

    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "scipy", "scikit-learn"))
    supported = ", ".join(simd.list_instruction_sets())
    print(f"fastml {__version__}, Python {platform.python_version()}, {libraries}, {platform.platform()}")
    print(f"Instruction set: {simd.get_instruction_set()} (this processor supports {supported})")
    print(f"Threads: {get_max_threads()}")
