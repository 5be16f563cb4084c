"""Conversion of arbitrary text to a label that Graphviz and matplotlib can render."""

import re

# Graphviz rejects a string of over 16 kB, and fails to lay out very wide nodes.
_MAX_LABEL_LENGTH = 100
# Control characters other than the line feed, and the other code points that XML, and therefore SVG, forbids.
_UNRENDERABLE_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def format_label(text: str) -> str:
    """Return `text` with Python escapes for unrenderable characters. The middle of a long text becomes an ellipsis."""
    text = _UNRENDERABLE_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    half_length = _MAX_LABEL_LENGTH // 2
    return text[:half_length] + "\N{HORIZONTAL ELLIPSIS}" + text[-half_length:]
