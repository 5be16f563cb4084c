from fastml._core.typing import Array, Float64Array, IndexArray

def count_neighbors(
    radius: float, counts: Float64Array, block: Float64Array, row_start: int, column_start: int
) -> None: ...
def mark_neighborhoods(
    radius: float, neighborhoods: Array, block: Float64Array, row_start: int, column_start: int
) -> None: ...
def sum_neighborhood_distances(
    neighborhoods: Array, sums: Float64Array, block: Float64Array, row_start: int, column_start: int
) -> None: ...
def find_separations(
    densities: IndexArray,
    min_denser_distances: Float64Array,
    max_distances: Float64Array,
    block: Float64Array,
    row_start: int,
    column_start: int,
) -> None: ...
