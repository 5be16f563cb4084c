"""Short int8 codes, whose distances estimate the exact ones."""

import numpy as np
from scipy.stats import ortho_group
from sklearn.utils.extmath import randomized_svd

from fastml._core.typing import Array, Float64Array, IndexArray
from fastml._kernels.core.encoding import HEADER_FIELDS, Encoding
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml._kernels.ivf.coarse_quantizer import Projection, encode_queries
from fastml._search.packing import estimate_center_and_scale

_PCA_SAMPLE_SIZE = 6000
# Scaled values are clipped to this magnitude, so that outliers do not dominate the components.
_PCA_CLIP_MAGNITUDE = 64
# With more dimensions, a full eigendecomposition is slower than a randomized SVD of the first components.
_MAX_DIMS_FOR_EIGH = 1024
_SVD_POWER_ITERATIONS = 2
# Prevents a division by zero for a constant sample.
_MIN_TOTAL_VARIANCE = 1e-30


def compute_principal_components(
    points: Points, training_indices: IndexArray, n_components: int, seed: int
) -> tuple[Array, Array]:
    """Return up to `n_components` principal components as rows, and their cumulative explained variance ratios."""
    sample = points.select(training_indices[:_PCA_SAMPLE_SIZE])
    rows = np.empty((sample.n_points, points.metric.n_dims))
    sample.copy_to(rows, 0, sample.n_points)
    center, scale = estimate_center_and_scale(points, centered=True)
    rows = np.clip((rows - center) * scale, -_PCA_CLIP_MAGNITUDE, _PCA_CLIP_MAGNITUDE).astype(np.float32)
    rows -= rows.mean(axis=0)
    if rows.shape[1] <= _MAX_DIMS_FOR_EIGH:
        eigenvalues, eigenvectors = np.linalg.eigh(rows.T @ rows)
        variances = eigenvalues[::-1][:n_components]
        components = eigenvectors.T[::-1][:n_components]
    else:
        _, singular_values, components = randomized_svd(
            rows, n_components, n_iter=_SVD_POWER_ITERATIONS, random_state=seed
        )
        variances = np.square(singular_values)
    total_variance = max(np.square(rows).sum(), _MIN_TOTAL_VARIANCE)
    return components, np.cumsum(variances) / total_variance


def apply_random_rotation(components: Float64Array, seed: int) -> Array:
    """Return a random orthonormal basis of the span of `components`, as float32.

    Its dimensions have similar variances, so one int8 scale suits all of them.
    """
    return (ortho_group.rvs(len(components), random_state=seed) @ components).astype(np.float32)


class Quantizer:
    """Projects points onto `components` and rounds them to int8. With `components=None`, it keeps every dimension."""

    def __init__(self, points: Points, components: Array | None) -> None:
        center, scale = estimate_center_and_scale(points, centered=True)
        self.encoding = Encoding("int8", points.metric, center, scale)
        self.projection = None
        if components is not None:
            self.projection = _make_projection(self.encoding, components)
            self.projected_metric = Metric("euclidean", len(components))
            # The projection has already centered and scaled the coordinates.
            self.encoding = Encoding("int8", self.projected_metric, np.zeros(len(components)), 1)

    def pack_points(self, points: Points, panels: Array, residual_weight: float) -> None:
        """Write the codes of `points` to `panels`, with error bounds of 0.

        Each point's score includes `residual_weight` times the squared norm that the projection discards.
        """
        if self.projection is None:
            self.encoding.pack_panels(points, panels, 0, len(panels))
        else:
            projected, squared_norms = self._project_points(self.projection, points, 0, points.n_points)
            self.encoding.pack_panels(projected, panels, 0, len(panels))
            projected_squared_norms = np.einsum("ij,ij->i", projected.array, projected.array)
            squared_residuals = np.zeros(len(panels) * self.encoding.panel_rows, np.float32)
            squared_residuals[: points.n_points] = np.maximum(squared_norms - projected_squared_norms, 0)
            packed_squared_norms = _get_header_field(self.encoding, panels, "squared_norm")
            packed_squared_norms += residual_weight * squared_residuals.reshape(len(panels), -1)
        error_bounds = _get_header_field(self.encoding, panels, "error")
        # NaN marks the padding rows.
        error_bounds[~np.isnan(error_bounds)] = 0

    def encode_queries(self, queries: Points, start: int, codes: Array) -> None:
        """Encode the queries from index `start` into the rows of `codes`, with error bounds of 0."""
        if self.projection is not None:
            queries, _ = self._project_points(self.projection, queries, start, len(codes))
            start = 0
        encode_queries(self.encoding, queries, start, codes, True)

    def _project_points(
        self, projection: Projection, points: Points, start: int, n_points: int
    ) -> tuple[Points, Array]:
        """Return the projections of `n_points` points from index `start`, and their squared norms before projection."""
        coordinates = np.empty((n_points, projection.stride), np.float32)
        squared_norms = np.empty(n_points, np.float32)
        projection.project_points(points, coordinates, squared_norms, start)
        return Points(coordinates[:, : self.projected_metric.n_dims], self.projected_metric), squared_norms


def _make_projection(input_encoding: Encoding, components: Array) -> Projection:
    """Pack `components` in the form that `Projection` requires."""
    n_components, n_dims = components.shape
    metric = Metric("euclidean", n_dims)
    unscaled_encoding = Encoding("int8", metric, np.zeros(n_dims), 1)
    panels = unscaled_encoding.allocate_panels(n_components)
    unscaled_encoding.pack_panels(Points(components / -2, metric), panels, 0, len(panels))
    _get_header_field(unscaled_encoding, panels, "squared_norm")[:] = 0
    return Projection(input_encoding, panels)


def _get_header_field(encoding: Encoding, panels: Array, name: str) -> Array:
    """Return a writable view of the header field `name` of every packed row, of shape (n_panels, panel_rows)."""
    return panels.view(np.float32).reshape(len(panels), encoding.row_words, -1)[:, HEADER_FIELDS[name]]
