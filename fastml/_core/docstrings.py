"""Sharing docstring sections between classes."""

import re
from collections.abc import Callable, Mapping


def substitute_docstring[Class: type](sections: Mapping[str, str]) -> Callable[[Class], Class]:
    """Return a class decorator that replaces each `{name}` in the docstring with `sections[name]`.

    Sections are indented as in a class body. The compiler has already removed that indent from the docstring.
    """

    def substitute(cls: Class) -> Class:
        for name, section in sections.items():
            cls.__doc__ = (cls.__doc__ or "").replace(f"{{{name}}}", section.replace("\n    ", "\n"))
        return cls

    return substitute


def extract_docstring_sections(cls: type) -> dict[str, str]:
    """Return the Parameters and Attributes sections of `cls`, as the argument of `substitute_docstring`."""
    match = re.search(r"Parameters\n.*(?=\n\nExamples)", cls.__doc__ or "", re.DOTALL)
    return {"sections": match[0].replace("\n", "\n    ") if match else ""}
