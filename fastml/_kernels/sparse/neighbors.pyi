from typing_extensions import disjoint_base

from fastml._core.typing import Array, Float64Array
from fastml._kernels.search.reducer import Reducer
from fastml._kernels.sparse.rows import CsrView

@disjoint_base
class SparseSearch:
    def __init__(
        self, rows: CsrView, squared_norms: Float64Array, is_cosine: bool, all_norms_in_range: bool
    ) -> None: ...
    def search(
        self,
        reducer: Reducer,
        queries: CsrView,
        squared_norms: Float64Array,
        norm_in_range: Array,
        start: int,
        stop: int,
    ) -> None: ...
    def fill_distances(
        self, queries: CsrView, squared_norms: Float64Array, norm_in_range: Array, out: Array, start: int, stop: int
    ) -> None: ...

def fill_squared_norms(rows: CsrView, squared_norms: Float64Array, norm_in_range: Array) -> None: ...
