from fastml._core.typing import Array, Float64Array
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points

HEADER_FIELDS: dict[str, int]

class Encoding:
    precision: str
    words: int
    query_bytes: int
    panel_rows: int
    panel_bytes: int
    tile_queries: int
    block_panels: int
    def __init__(
        self, precision: str, metric: Metric, center: Float64Array, scale: float, magnified: float = 1
    ) -> None: ...
    def new_panels(self, n_points: int) -> Array: ...
    def pack(self, points: Points, panels: Array, first: int, last: int) -> None: ...
