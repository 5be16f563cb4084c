from typing import final

from fastml._core.typing import Float64Array
from fastml._kernels.sparse.inverted_index import InvertedIndex
from fastml._kernels.sparse.rows import CsrView

@final
class Gram:
    def __init__(self, atoms: CsrView, precomputed: Float64Array | None, max_size: int) -> None: ...

def fill_packed_gram(atoms: CsrView, index: InvertedIndex | None, out: Float64Array, start: int, stop: int) -> None: ...
