from typing import final

from fastml._core.typing import Array, Float64Array
from fastml._kernels.core.points import Points

@final
class UnpackedAssigner:
    def __init__(self, points: Points, centers: Float64Array, allow_float32: bool = True) -> None: ...
    def assign(self, labels: Array, start: int, stop: int) -> None: ...
