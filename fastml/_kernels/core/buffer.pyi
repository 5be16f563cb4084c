from typing import Self

from numpy.typing import DTypeLike
from typing_extensions import disjoint_base

from fastml._core.typing import Array

def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = ...) -> Array: ...

@disjoint_base
class Buffer:
    def __new__(cls, n_bytes: int) -> Self: ...

@disjoint_base
class Arena: ...
