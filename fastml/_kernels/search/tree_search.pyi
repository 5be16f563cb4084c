from fastml._core.typing import Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.search.reducer import Reducer
from fastml._kernels.search.spatial_tree import SpatialTree

def search_tree(reducer: Reducer, tree: SpatialTree, query_indices: IndexArray) -> int: ...
def find_query_cells(tree: SpatialTree, queries: Points, cells: Array, start: int, stop: int) -> None: ...
