from typing_extensions import disjoint_base

from fastml._core.typing import Array, Float64Array
from fastml._kernels.sparse.rows import CsrView

@disjoint_base
class SparseCenterDistances:
    def __init__(self, centers: Float64Array) -> None: ...
    @property
    def squared_norms(self) -> memoryview: ...
    def compute_distances(
        self, rows: CsrView, squared_norms: Float64Array, out: Float64Array, start: int, stop: int
    ) -> None: ...

def add_weighted_rows(rows: CsrView, labels: Array, weights: Float64Array, sums: Float64Array) -> None: ...
