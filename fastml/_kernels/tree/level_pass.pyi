from collections.abc import Callable
from typing import final

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.tree.params import TreeConfig

GOES_RIGHT_SHIFT: int
NO_NODE: int

def get_bytes_per_node(n_classes: int, max_categories: int, n_features: int, n_threads: int) -> int: ...

@final
class LevelSplitter:
    def __init__(
        self,
        config: TreeConfig,
        frontier: tuple[IndexArray, IndexArray, Float64Array],
        node_of_row: Array,
        class_list: Array | None,
        check_cancelled: Callable[[], None],
    ) -> None: ...
    def find_best_splits(self, entries: Array, n_categories: int, splits: Array) -> None: ...
    def set_row_directions(
        self, entries: Array, n_categories: int, slot_mask: Array, splits: Array
    ) -> dict[int, Array]: ...
    def move_rows_to_children(self, labels: Array, left_children: IndexArray) -> tuple[IndexArray, Float64Array]: ...

@final
class FeatureScan:
    def __init__(self, level: LevelSplitter, n_categories: int) -> None: ...
