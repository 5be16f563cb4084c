from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.sparse.rows import CsrView

def sum_omitted_targets(
    row_targets: CsrView,
    group_targets: CsrView | None,
    distances: Float64Array,
    indices: IndexArray,
    self_rows: IndexArray | None,
    tied_points: IndexArray,
    n_tied_points: IndexArray,
) -> tuple[Float64Array, IndexArray, IndexArray]: ...
