from scipy.sparse import csr_array

from fastml._core.typing import Float64Array, IndexArray

def accumulate_votes(
    labels: IndexArray,
    class_sizes: IndexArray,
    neighbors: IndexArray,
    distances: Float64Array | None,
    weights: Float64Array | None,
    omitted_counts: csr_array | None,
    predictions: IndexArray,
    probabilities: Float64Array | None,
) -> None: ...
