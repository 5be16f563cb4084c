from collections.abc import Callable
from typing import final

from fastml._core.typing import Array, Matrix
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import TreeBuffer

@final
class SparseGrower:
    def __init__(self, config: TreeConfig, matrix: Matrix, row_entries: Array) -> None: ...
    def grow_tree(self, tree: TreeBuffer, n_nonzeros: int, update_progress: Callable[[int], object]) -> None: ...
