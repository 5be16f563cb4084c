from typing import final

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.encoding import Encoding
from fastml._kernels.core.points import Points

BLOCK_POINTS: int

def sum_potentials(
    closest_distances: Float64Array, weights: Float64Array, scale: float, out: Float64Array, start: int, stop: int
) -> None: ...

@final
class CandidateEvaluator:
    @property
    def gains(self) -> Float64Array: ...
    def __init__(
        self,
        points: Points,
        encoding: Encoding,
        packed: Array,
        weights: Float64Array,
        closest_distances: Float64Array,
        n_candidates: int,
    ) -> None: ...
    def set_candidates(self, candidates: Points, scale: float) -> None: ...
    def estimate_gains(self, start: int, stop: int) -> None: ...
    def compute_exact_gains(self, candidate_indices: IndexArray, commit: bool, start: int, stop: int) -> int: ...

def sample_points(
    closest_distances: Float64Array,
    weights: Float64Array,
    scale: float,
    cumulative_potentials: Float64Array,
    fractions: Float64Array,
) -> IndexArray: ...
