from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.sparse.rows import CsrView
from fastml._kernels.text.gram import Gram

def compute_ridge_codes(
    gram: Gram, atom_indices: Array, similarities: Float64Array, alpha: float, codes: Float64Array, gains: Float64Array
) -> None: ...
def run_gauss_seidel_sweep(
    rows: CsrView,
    labels: IndexArray,
    penalties: Float64Array,
    class_start: int,
    dual_coef: Float64Array,
    coef: Float64Array,
    start: int,
    stop: int,
) -> None: ...
