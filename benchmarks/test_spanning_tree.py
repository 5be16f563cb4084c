"""Benchmarks of minimum spanning trees, MST clustering and segmentation.

quitefastmst, Genie and Lumbermark serve only as timing baselines.
"""

from functools import partial
from typing import NamedTuple

import genieclust
import lumbermark
import numpy as np
import pytest
import quitefastmst
import skimage.data
import skimage.segmentation
from scipy.sparse import coo_array
from scipy.sparse.csgraph import depth_first_order
from sklearn.datasets import make_blobs

from benchmarks import data
from fastml._core.threads import Executor
from fastml._graph.spanning_tree import build_mst
from fastml.cluster import MSTClustering, minimum_spanning_tree, segment_image
from fastml.cluster._spanning.cutting import CutRule, CutSequence

# Prim's algorithm is quadratic, so for large inputs its time is extrapolated from this many rows.
PRIM_SAMPLE_ROWS = 10_000
# quitefastmst's "auto" algorithm is a separate baseline up to this many features.
MAX_FEATURES_FOR_AUTO_BASELINE = 20
# The defaults of MSTClustering.
BALANCE_POWER = 1.5
SIZE_POWER = 1


def make_dataset(dataset, n_rows, n_features):
    if dataset == "MNIST":
        return data.load_images(dataset, "float32")[0][:n_rows]
    if dataset == "blobs":
        return make_blobs(n_rows, n_features, centers=10, random_state=0)[0]
    return np.random.default_rng(0).random((n_rows, n_features))


def compute_prim_total_length(X):
    """Return the total length of the tree of `X`, by Prim's algorithm on the full float32 Gram matrix."""
    X = (X - X.mean(axis=0)).astype(np.float32)
    gram = X @ X.T
    squared_norms = np.einsum("ij,ij->i", X, X)
    squared_distances_to_tree = np.full(len(X), np.inf, np.float32)
    row = 0
    total_length = 0.0
    for _ in range(len(X) - 1):
        row_squared_norm = squared_norms[row]
        # Infinity excludes a visited row from all later steps.
        squared_norms[row] = np.inf
        squared_distances_to_tree[row] = np.inf
        squared_distances = squared_norms - 2 * gram[row] + row_squared_norm
        np.minimum(squared_distances_to_tree, squared_distances, out=squared_distances_to_tree)
        row = squared_distances_to_tree.argmin()
        total_length += max(float(squared_distances_to_tree[row]), 0) ** 0.5
    return total_length


def compute_quitefastmst_total_length(X, algorithm):
    return quitefastmst.mst_euclid(X, algorithm=algorithm)[0].sum()


def make_total_length_check():
    """Return a check that every total length agrees with the first one that it receives."""
    total_lengths = []

    def check_total_length(total_length, name):
        total_lengths.append(total_length)
        assert total_length == pytest.approx(total_lengths[0], rel=1e-4)

    return check_total_length


@pytest.mark.parametrize("dataset", ["blobs", "uniform"])
@pytest.mark.parametrize(("n_rows", "n_features"), [(1_000_000, 2), (200_000, 5)])
def test_mst_low_dimensional(compare_runtimes, dataset, n_rows, n_features):
    X = make_dataset(dataset, n_rows, n_features)
    prim_work_fraction = (PRIM_SAMPLE_ROWS / n_rows) ** 2
    compare_runtimes(
        f"Spanning tree, {dataset} {n_rows:,} x {n_features}",
        lambda: minimum_spanning_tree(X)[1].sum(),
        {"quitefastmst": partial(compute_quitefastmst_total_length, X, "auto")},
        unranked={"numpy Prim": (partial(compute_prim_total_length, X[:PRIM_SAMPLE_ROWS]), prim_work_fraction)},
        check=make_total_length_check(),
        target=2,
        charted=dataset == "blobs",
    )


@pytest.mark.parametrize(
    ("dataset", "n_rows", "n_features"), [("blobs", 20_000, 16), ("blobs", 20_000, 64), ("MNIST", 10_000, 784)]
)
def test_mst_high_dimensional(compare_runtimes, dataset, n_rows, n_features):
    X = make_dataset(dataset, n_rows, n_features)
    algorithms = ["brute", "auto"] if n_features <= MAX_FEATURES_FOR_AUTO_BASELINE else ["brute"]
    baselines = {f"quitefastmst {name}": partial(compute_quitefastmst_total_length, X, name) for name in algorithms}
    compare_runtimes(
        f"Spanning tree, {dataset} {n_rows:,} x {n_features}",
        lambda: minimum_spanning_tree(X)[1].sum(),
        baselines | {"numpy Prim": partial(compute_prim_total_length, X)},
        check=make_total_length_check(),
        target=2,
        rounds=2,
    )


@pytest.mark.parametrize(
    ("n_rows", "n_features", "target"), [(1_000_000, 2, 3.5), (200_000, 5, 2), (20_000, 16, 2), (20_000, 64, 2)]
)
def test_clustering_end_to_end(compare_runtimes, n_rows, n_features, target):
    X = make_dataset("blobs", n_rows, n_features)
    compare_runtimes(
        f"Spanning-tree clustering, blobs {n_rows:,} x {n_features}",
        lambda: MSTClustering(10).fit_predict(X),
        {
            "Genie": lambda: genieclust.Genie(10).fit_predict(X),
            "Lumbermark": lambda: lumbermark.Lumbermark(10).fit_predict(X),
        },
        unranked={"fastml with 1,000 clusters": (lambda: MSTClustering(1000).fit(X), 1)},
        check=lambda labels, name: np.testing.assert_equal(len(np.unique(labels)), 10),
        target=target,
        rounds=1,
        charted=n_features == 2,
    )


class Component(NamedTuple):
    """A subtree whose vertices are in preorder, with the score and the position of its best cut."""

    best_score: float
    best_position: int
    subtree_sizes: np.ndarray
    parent_edge_lengths: np.ndarray


def compute_cut_scores_in_numpy(edges, lengths, n_cuts):
    """Return the scores of the first `n_cuts` cuts. scipy roots the tree, and pointer jumping gives subtree sizes."""
    n_rows = len(edges) + 1
    preorder, parents = depth_first_order(coo_array((lengths, edges.T), (n_rows, n_rows)).tocsr(), 0, directed=False)
    parents[0] = 0
    positions = np.empty(n_rows, int)
    positions[preorder] = np.arange(n_rows)
    children = np.where(parents[edges[:, 0]] == edges[:, 1], *edges.T)
    parent_edge_lengths = np.zeros(n_rows)
    parent_edge_lengths[positions[children]] = lengths
    last_descendants = np.arange(n_rows)
    np.maximum.at(last_descendants, positions[parents], positions)
    while ((next_descendants := last_descendants[last_descendants]) != last_descendants).any():
        last_descendants = next_descendants

    def score_component(subtree_sizes, edge_lengths):
        n_vertices = len(subtree_sizes)
        balances = np.sqrt(2.0 * subtree_sizes * (n_vertices - subtree_sizes)) / n_vertices
        scores = edge_lengths * balances**BALANCE_POWER * (n_vertices / n_rows) ** SIZE_POWER
        return Component(scores.max(), scores.argmax(), subtree_sizes, edge_lengths)

    components = [score_component(last_descendants - np.arange(n_rows) + 1, parent_edge_lengths)]
    cut_scores = []
    for _ in range(n_cuts):
        best_index = max(range(len(components)), key=lambda index: components[index].best_score)
        score, position, subtree_sizes, edge_lengths = components.pop(best_index)
        subtree = slice(position, position + subtree_sizes[position])
        is_ancestor = np.arange(position) + subtree_sizes[:position] > position
        subtree_sizes[:position] -= subtree_sizes[position] * is_ancestor
        components.append(score_component(subtree_sizes[subtree], edge_lengths[subtree]))
        components.append(score_component(np.delete(subtree_sizes, subtree), np.delete(edge_lengths, subtree)))
        cut_scores.append(score)
    return cut_scores


def test_cut_selection(compare_runtimes):
    n_cuts = 119
    tree = build_mst(make_dataset("blobs", 1_000_000, 2), "euclidean", Executor())
    run_numpy = partial(compute_cut_scores_in_numpy, tree.edges, tree.lengths, n_cuts)
    expected = run_numpy()

    def compute_cut_scores():
        cuts = CutSequence(tree, None, CutRule(BALANCE_POWER, SIZE_POWER, min_cluster_size=1))
        cuts.extend(n_cuts)
        return cuts.scores

    compare_runtimes(
        "Reweighting and cutting alone, 1M rows, 120 clusters",
        compute_cut_scores,
        {"numpy": run_numpy},
        check=lambda scores, name: np.testing.assert_allclose(scores, expected),
        target=10,
        charted=False,
    )


def test_connected_segmentation(compare_runtimes):
    image = skimage.data.astronaut()
    compare_runtimes(
        "Segmenting a 512 x 512 photograph, connected",
        partial(segment_image, image, 30, connected=True),
        {"felzenszwalb": partial(skimage.segmentation.felzenszwalb, image, scale=600, min_size=500)},
        check=lambda labels, name: f"{labels.max() + 1} segments",
        target=2,
    )
