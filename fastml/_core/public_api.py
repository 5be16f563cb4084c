"""Public module paths for the classes and functions that private modules define."""

import inspect
import linecache
import sys


def set_public_module(package: str) -> None:
    """Set `__module__` to `package` for each name in its `__all__`, so that saved models name no private module.

    `inspect.getsource` looks for a class in the file of its `__module__`, at line `__firstlineno__`. So the source
    of each defining module is appended to the package's entry in `linecache`, and the line numbers are shifted.
    """
    module = sys.modules[package]
    package_file = inspect.getfile(module)
    lines = list(linecache.getlines(package_file))
    for name in module.__all__:
        member = getattr(module, name)
        if not isinstance(member, type):
            member.__module__ = package
            continue
        first_line = len(lines) + vars(member)["__firstlineno__"]
        lines += linecache.getlines(inspect.getfile(member))
        member.__module__ = package  # This assignment deletes `__firstlineno__`.
        member.__firstlineno__ = first_line  # type: ignore[attr-defined]
    # An entry without a modification time is never invalidated.
    linecache.cache[package_file] = (sum(map(len, lines)), None, lines, package_file)
