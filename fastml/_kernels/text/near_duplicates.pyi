from collections.abc import Callable

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.sparse.inverted_index import InvertedIndex
from fastml._kernels.sparse.rows import CsrView

def select_validation_rows(
    index: InvertedIndex,
    rows: CsrView,
    min_similarities: Float64Array,
    candidates: IndexArray,
    max_validation_size: int,
    max_held_out: int,
    is_held_out: Array,
    check_cancelled: Callable[[], None],
) -> IndexArray: ...
