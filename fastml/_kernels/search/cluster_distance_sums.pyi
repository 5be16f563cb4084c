from fastml._core.typing import Array, IndexArray

class ClusterDistanceSums:
    intra_cluster_sums: memoryview
    min_inter_cluster_means: memoryview
    def __init__(self, starts: IndexArray) -> None: ...
    def add(self, block: Array, top: int, left: int) -> None: ...
