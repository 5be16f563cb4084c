from fastml._core.typing import Float64Array, IndexArray

def find_distance_gaps(
    distances: Float64Array, zero_counts: IndexArray, gap_ranks: IndexArray, gap_ratios: Float64Array
) -> None: ...
