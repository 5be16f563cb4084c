from collections.abc import Callable

from typing_extensions import disjoint_base

from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.search.reducer import Reducer

@disjoint_base
class RadiusReducer(Reducer):
    def __init__(
        self,
        queries: Points | None,
        points: Points | None,
        self_offset: int,
        check_cancelled: Callable[[], None],
        radii: Float64Array,
        counts: IndexArray,
        sort_results: bool,
        return_distance: bool,
    ) -> None: ...
    def copy_to(self, offsets: IndexArray, distances: Float64Array | None, indices: IndexArray) -> None: ...
