from collections.abc import Callable
from typing import final

from fastml._core.typing import Array
from fastml._kernels.tree.params import TreeConfig
from fastml._kernels.tree.tree_buffer import TreeBuffer

@final
class FeatureData:
    def __init__(
        self,
        config: TreeConfig,
        attribute_lists: Array,
        row_entries: Array,
        X_binned: Array,
        binned_column_indices: Array,
        n_bins: Array,
        missing_bins: Array,
        is_categorical: Array,
    ) -> None: ...
    @staticmethod
    def from_unsorted(config: TreeConfig, row_entries: Array, X: Array) -> FeatureData: ...

@final
class DepthFirstWorker:
    def __init__(self, data: FeatureData, scratch: Array, check_cancelled: Callable[[], None]) -> None: ...
    @property
    def n_entries_written(self) -> int: ...
    def search_node(self, tree: TreeBuffer, node_index: int, active_features: Array, splits: Array) -> None: ...
    def split_node(self, tree: TreeBuffer, node_index: int, active_features: Array, splits: Array) -> int: ...
    def partition_node(self, tree: TreeBuffer, node_index: int, active_features: Array) -> None: ...
    def grow_tree(self, tree: TreeBuffer, root_features: Array) -> None: ...
