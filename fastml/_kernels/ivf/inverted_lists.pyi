from typing import final

from fastml._core.typing import Array, IndexArray
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.search.reducer import Reducer

@final
class InvertedLists:
    @property
    def encoding(self) -> Encoding: ...
    def __init__(
        self,
        encoding: Encoding,
        panels: Array,
        point_indices: IndexArray,
        offsets: IndexArray,
        panel_offsets: IndexArray,
        has_overlap: bool,
    ) -> None: ...

def scan_lists(
    reducer: Reducer, lists: InvertedLists, codes: Array, probes: Array, query_indices: IndexArray, is_approximate: bool
) -> None: ...
def enhance_lists(
    point_indices: IndexArray, offsets: IndexArray, neighbors: IndexArray
) -> tuple[IndexArray, IndexArray]: ...
