from collections.abc import Callable

from typing_extensions import disjoint_base

from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.search.reducer import Reducer

def get_query_state_bytes(k: int) -> int: ...

@disjoint_base
class KnnReducer(Reducer):
    def __init__(
        self,
        queries: Points | None,
        points: Points | None,
        self_offset: int,
        check_cancelled: Callable[[], None],
        distances: Float64Array,
        indices: IndexArray,
        shortlist_size: int = 0,
    ) -> None: ...

@disjoint_base
class TieReducer(KnnReducer):
    def __init__(
        self,
        queries: Points | None,
        points: Points | None,
        self_rows: IndexArray | None,
        check_cancelled: Callable[[], None],
        distances: Float64Array,
        indices: IndexArray,
        tied_points: IndexArray,
        n_tied_points: IndexArray,
    ) -> None: ...
