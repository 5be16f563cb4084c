from typing import final

from fastml._kernels.sparse.rows import CsrView

@final
class DotProductAccumulator:
    def __init__(self, n_rows: int) -> None: ...

@final
class InvertedIndex:
    def __init__(self, rows: CsrView | None = None) -> None: ...
    @property
    def n_rows(self) -> int: ...
