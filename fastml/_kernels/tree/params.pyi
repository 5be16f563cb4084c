from typing import Any, final

from fastml._core.typing import Float64Array

@final
class TreeConfig:
    def __init__(self, parameters: Any, n_rows: int, weights: Float64Array | None) -> None: ...
