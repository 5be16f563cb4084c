"""Image segmentation by cutting a minimum spanning tree of the pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastml._core.parameters import check_bool, check_integer, check_n_jobs, check_number
from fastml._core.threads import Executor
from fastml._core.typing import ArrayLike, Float64Array
from fastml._graph.boruvka import mst_from_graph
from fastml._graph.spanning_tree import SpanningTree, build_mst, compute_edge_lengths
from fastml._kernels.core.metric import Metric
from fastml._kernels.core.points import Points
from fastml.cluster._spanning.cutting import CutRule, CutSequence
from fastml.cluster._spanning.image import check_image

# A higher balance_power oversegments smooth regions, such as sky.
_CUT_RULE = CutRule(balance_power=1.0, size_power=1.0, min_cluster_size=None)
# Color has no influence beyond this distance between adjacent pixels.
_MAX_PIXEL_SPACING = 1e100

# The columns of a pixel's neighbor list, in order of increasing pixel index, as `mst_from_graph` requires.
_N_DIRECTIONS = 4
_UP, _LEFT, _RIGHT, _DOWN = range(_N_DIRECTIONS)


def segment_image(
    image: ArrayLike,
    n_segments: int,
    spatial_weight: float = 0.3,
    connected: bool = False,
    *,
    n_jobs: int | None = None,
) -> NDArray[Any]:
    """Label each pixel of `image` with its segment.

    The features of a pixel are its channels, divided by the range of the image's values, and its two coordinates
    multiplied by `spatial_weight / max(height, width)`. The pixels are clustered as by :class:`MSTClustering`, with
    both powers 1.

    Parameters
    ----------
    image : array-like of shape (height, width) or (height, width, n_channels), or a Pillow image
        An image of booleans, integers or floats in any range. The last of 2 or 4 channels is alpha, and the color of
        a transparent pixel is ignored.
    n_segments : int
        The number of segments.
    spatial_weight : float, default=0.3
        The weight of position relative to color.
    connected : bool, default=False
        Whether to allow edges only between 4-connected pixels, so that each segment is one connected region. This is
        faster, but segments leak across soft boundaries.
    n_jobs : int, default=None
        The number of threads. None means every available core.

    Returns
    -------
    labels : int32 ndarray of shape (height, width)
        The segment of each pixel.

    Examples
    --------
    >>> from fastml.cluster import segment_image
    >>> segment_image([[0.0, 0.1, 0.9], [0.0, 0.8, 0.9]], 2)
    array([[0, 0, 1],
           [0, 1, 1]], dtype=int32)
    """
    n_segments = check_integer("n_segments", n_segments, 1)
    executor = Executor(check_n_jobs(n_jobs))
    check_bool("connected", connected)
    intensities = check_image(image)
    height, width, n_channels = intensities.shape
    pixel_spacing = check_number("spatial_weight", spatial_weight, allow_zero=True) / max(height, width)
    if pixel_spacing > _MAX_PIXEL_SPACING:
        raise ValueError(
            f"spatial_weight / max(height, width) must be at most {_MAX_PIXEL_SPACING}; "
            f"got spatial_weight={spatial_weight}."
        )

    if connected:
        tree = _build_grid_mst(intensities, pixel_spacing, executor)
    else:
        features = np.dstack([intensities, *(pixel_spacing * np.indices((height, width)))])
        tree = build_mst(features.reshape(-1, n_channels + 2), "euclidean", executor)
    cuts = CutSequence(tree, None, _CUT_RULE)
    cuts.cut_into(n_segments, "n_segments")
    return cuts.rooted_tree.label_components(cuts.edges).reshape(height, width)


def _build_grid_mst(intensities: Float64Array, pixel_spacing: float, executor: Executor) -> SpanningTree:
    """Return the minimum spanning tree of the 4-connected pixel grid, whose pixels are `pixel_spacing` apart."""
    height, width, n_channels = intensities.shape
    pixel_indices = np.arange(height * width).reshape(height, width)
    # At the border, the missing neighbor is the pixel itself, at infinite distance.
    neighbors = np.repeat(pixel_indices[..., None], _N_DIRECTIONS, axis=2)
    distances = np.full((height, width, _N_DIRECTIONS), np.inf)
    # All edges have the same spatial length, so the squared color distance alone orders them.
    for first, second, backward, forward in (
        (np.s_[:-1], np.s_[1:], _UP, _DOWN),
        (np.s_[:, :-1], np.s_[:, 1:], _LEFT, _RIGHT),
    ):
        differences = intensities[second] - intensities[first]
        squared_distances = np.einsum("ijk,ijk->ij", differences, differences)
        neighbors[first][..., forward] = pixel_indices[second]
        neighbors[second][..., backward] = pixel_indices[first]
        distances[first][..., forward] = squared_distances
        distances[second][..., backward] = squared_distances
    edges = mst_from_graph(neighbors.reshape(-1, _N_DIRECTIONS), distances.reshape(-1, _N_DIRECTIONS), executor)

    colors = Points(intensities.reshape(-1, n_channels), Metric("euclidean", n_channels))
    color_distances = compute_edge_lengths(colors, edges, executor)
    lengths = np.sqrt(color_distances * color_distances + pixel_spacing * pixel_spacing)
    return SpanningTree(edges, lengths, hashes=pixel_indices.ravel().astype(np.uint64))
