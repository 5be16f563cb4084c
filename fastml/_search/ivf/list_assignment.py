"""The assignment of points to inverted lists."""

from typing import NamedTuple

import numpy as np

from fastml._core.typing import Float64Array, IndexArray
from fastml._kernels.core.points import Points
from fastml._kernels.ivf.inverted_lists import enhance_lists
from fastml._search.duplicates import get_inverse_indices


class ListAssignment(NamedTuple):
    """List i has the center `centers[i]` and the points `point_indices[offsets[i]:offsets[i + 1]]`. None is empty."""

    centers: Float64Array
    point_indices: IndexArray
    offsets: IndexArray

    def add_neighbors(self, neighbors: IndexArray) -> ListAssignment:
        """Return lists that also hold `neighbors[i]` wherever these hold point i. A row of -1 adds none."""
        return ListAssignment(self.centers, *enhance_lists(self.point_indices, self.offsets, neighbors))

    def compute_row_labels(self, points: Points) -> IndexArray:
        """Return the list index of each row of `points.array`, duplicates included. The lists must be disjoint."""
        labels = np.empty(points.n_points, np.int64)
        labels[self.point_indices] = np.repeat(np.arange(len(self.centers)), np.diff(self.offsets))
        inverse_indices = get_inverse_indices(points)
        return labels if inverse_indices is None else labels[inverse_indices]
