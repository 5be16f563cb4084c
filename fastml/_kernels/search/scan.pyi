from fastml._core.typing import Array
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.search.reducer import Reducer

def scan_tiles(
    reducer: Reducer,
    encoding: Encoding,
    packed: Array | None,
    query_start: int,
    query_stop: int,
    point_start: int,
    point_stop: int,
    max_false_positives: float,
) -> bool: ...
def scan_unpacked(reducer: Reducer, query_start: int, query_stop: int, point_start: int, point_stop: int) -> None: ...
