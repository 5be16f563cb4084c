"""Error messages for missing optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_package(package: str, feature: str, install: str | None = None) -> Iterator[None]:
    """Return a context that re-raises a ModuleNotFoundError for `package` with its pip install command.

    `feature` names what needs the package. `install` is the argument of `pip install`, if that is not `package`.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != package:
            raise
        message = f"{feature} needs {package}. Install it with: pip install {install or package}"
        raise ModuleNotFoundError(message, name=package) from None
