from typing import final

import numpy as np

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.tree.params import TreeConfig

NODE_DTYPE: np.dtype
SPLIT_RECORD_BYTES: int
MISSING_DIRECTION_NONE: int
MISSING_DIRECTION_LEFT: int

@final
class TreeBuffer:
    def __init__(self, config: TreeConfig, root: Array, class_counts: Float64Array) -> None: ...
    @property
    def n_nodes(self) -> int: ...
    def is_splittable(self, node: int) -> bool: ...
    def export_nodes(self, start: int, stop: int) -> tuple[Array, Float64Array]: ...
    def export_category_directions(self) -> Array: ...
    def apply_best_splits(self, nodes: IndexArray, splits: Array) -> tuple[IndexArray, IndexArray]: ...
    def set_child_statistics(
        self,
        nodes: IndexArray,
        row_counts: IndexArray,
        class_counts: Float64Array,
        categorical_splits: dict[int, Array],
    ) -> None: ...
