from typing import final

import numpy as np

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.metric import Metric

DTYPES: dict[np.dtype, int]

@final
class Points:
    def __init__(
        self,
        array: Array,
        metric: Metric,
        groups: tuple[IndexArray, IndexArray] | None = None,
        rows: IndexArray | None = None,
    ) -> None: ...
    @property
    def array(self) -> Array: ...
    @property
    def metric(self) -> Metric: ...
    @property
    def n_points(self) -> int: ...
    @property
    def rows(self) -> IndexArray | None: ...
    @property
    def groups(self) -> tuple[IndexArray, IndexArray] | None: ...
    def get_rows(self, indices: IndexArray | slice = ...) -> Array: ...
    def select(self, indices: IndexArray) -> Points: ...
    def copy_to(self, out: Float64Array, start: int, stop: int, step: int = 1) -> None: ...
