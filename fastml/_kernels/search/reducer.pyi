from collections.abc import Callable

from typing_extensions import disjoint_base

from fastml._kernels.core.points import Points

@disjoint_base
class Reducer:
    def __init__(
        self, queries: Points | None, points: Points | None, self_offset: int, check_cancelled: Callable[[], None]
    ) -> None: ...
