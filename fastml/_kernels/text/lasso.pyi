from collections.abc import Callable

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.text.gram import Gram

def compute_lasso_codes(
    gram: Gram,
    labels: IndexArray,
    atom_indices: Array,
    correlations: Float64Array,
    alpha: float,
    codes: Float64Array,
    gains: Float64Array,
    check_cancelled: Callable[[], None],
) -> None: ...
