from typing import final

from fastml._core.typing import Array, Float64Array
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points

@final
class EncodedCenters:
    def __init__(self, centers: Points, encoding: Encoding) -> None: ...
    def update_centers(self, new_centers: Float64Array, start: int, stop: int) -> None: ...
    def assign(
        self,
        points: Points,
        packed: Array | None,
        margins: Array | None,
        block_size: int,
        labels: Array,
        start: int,
        stop: int,
    ) -> tuple[int, int]: ...

def fill_assigned_distances(
    points: Points, centers: Float64Array, labels: Array, distances: Float64Array, start: int, stop: int
) -> None: ...
