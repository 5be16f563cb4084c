from typing import final

from fastml._core.typing import Array, Float64Array, IndexArray

@final
class RootedTree:
    def __init__(self, edges: IndexArray) -> None: ...
    def label_components(self, cut_edges: IndexArray) -> Array: ...

@final
class EdgeCutter:
    def __init__(
        self,
        tree: RootedTree,
        lengths: Float64Array,
        tie_keys: Array,
        weights: Float64Array | None,
        balance_power: float,
        size_power: float,
        min_weight: float,
    ) -> None: ...
    def set_min_weight(self, min_weight: float) -> None: ...
    def can_cut(self) -> bool: ...
    def cut_best_edge(self) -> tuple[int, float]: ...
