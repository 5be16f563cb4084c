from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points

def compute_block_tiled(
    queries: Points,
    points: Points,
    encoding: Encoding,
    out: Array,
    query_start: int,
    query_stop: int,
    point_start: int,
    point_stop: int,
    max_recompute_fraction: float,
) -> bool: ...
def compute_block_exact(
    queries: Points, points: Points, out: Array, query_start: int, query_stop: int, point_start: int, point_stop: int
) -> None: ...
def copy_upper_to_lower(out: Array, row_start: int, row_stop: int, column_start: int, column_stop: int) -> None: ...
def compute_paired_distances(points: Points, pairs: IndexArray, out: Float64Array, start: int, stop: int) -> None: ...
