from collections.abc import Iterable

from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.search.reducer import Reducer

def scan_exact(reducer: Reducer, query_start: int, query_stop: int, point_start: int, point_stop: int) -> None: ...
def scan_precomputed(
    reducer: Reducer,
    query_start: int,
    n_queries: int,
    blocks: Iterable[tuple[Float64Array, IndexArray, IndexArray | None, int]],
) -> None: ...
