"""Interruptible execution of serial calls whose duration grows with the training rows."""

from collections.abc import Callable
from typing import Any

from fastml._core.threads import run_interruptibly

# A pass over fewer values takes under 0.2 s, and over more it takes far longer than starting a thread.
_MIN_THREAD_VALUES = 1 << 21


def run_serial_pass[Result](n_values: int, function: Callable[..., Result], *arguments: Any) -> Result:
    """Return `function(*arguments)`, which processes `n_values` values without the GIL and modifies no argument."""
    return run_interruptibly(function, *arguments) if n_values >= _MIN_THREAD_VALUES else function(*arguments)
