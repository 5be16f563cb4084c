from typing import Any, final

from fastml._core.typing import Array, IndexArray
from fastml._kernels.sparse.rows import CsrView

@final
class TreePredictor:
    def __init__(self, tree: Any, columns: IndexArray) -> None: ...
    def apply_dense(self, X: Array, leaves: IndexArray) -> None: ...
    def apply_sparse(self, rows: CsrView, leaves: IndexArray, start: int, stop: int) -> None: ...
