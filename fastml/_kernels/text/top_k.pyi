from fastml._core.typing import Array, Float64Array
from fastml._kernels.sparse.inverted_index import InvertedIndex
from fastml._kernels.sparse.rows import CsrView

def find_top_k_by_dot_product(
    index: InvertedIndex, queries: CsrView, row_indices: Array, products: Float64Array
) -> None: ...
def mark_top_k(scores: Float64Array, k: int, mask: Array) -> None: ...
