import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.tree
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import xlogy
from sklearn import clone

from fastml.datasets import make_agrawal
from fastml.tree import DecisionTreeClassifier, export_text
from tests import data_generators
from tests.real_data import get_shared_path
from tests.tree.data_generators import assert_same_tree, make_mixed_table, make_numeric_data

ALGORITHMS = ["auto", "sprint", "flags", "sliq"]


def compute_split_cost(left_counts, total_counts, criterion):
    """Return the sum of the children's weighted impurities for each row of `left_counts`."""
    sides = np.array([left_counts, total_counts - left_counts])
    weights = sides.sum(axis=-1)
    if criterion == "gini":
        return (weights - np.square(sides).sum(axis=-1) / weights).sum(axis=0)
    return (xlogy(weights, weights) - xlogy(sides, np.maximum(sides, 1e-300)).sum(axis=-1)).sum(axis=0)


def find_min_split_cost(X, one_hot_weights, criterion, min_samples_leaf):
    """Return the lowest cost of any threshold split of `X`, by exhaustive search."""
    left_masks = [
        (column <= value) | (np.isnan(column) & missing_left)
        for column in X.T
        for value in np.unique(column)
        for missing_left in {False, np.isnan(column).any()}
    ]
    valid_masks = [mask for mask in left_masks if min_samples_leaf <= mask.sum() <= len(X) - min_samples_leaf]
    return compute_split_cost(
        np.array(valid_masks).reshape(-1, len(X)) @ one_hot_weights, one_hot_weights.sum(axis=0), criterion
    ).min(initial=np.inf)


@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize(
    ("n_classes", "missing_fraction", "weighted", "min_samples_leaf"),
    [(2, 0, False, 1), (2, 0.1, True, 1), (5, 0.1, False, 7), (4, 0, True, 3)],
)
def test_each_split_has_minimum_cost_by_exhaustive_search(
    criterion, n_classes, missing_fraction, weighted, min_samples_leaf
):
    rng = np.random.default_rng(n_classes)
    X, y = make_numeric_data(rng, 450, n_classes, missing_fraction)
    weights = rng.exponential(size=len(y)) ** 3 if weighted else np.ones(len(y))
    model = DecisionTreeClassifier(criterion=criterion, min_samples_leaf=min_samples_leaf).fit(X, y, weights)
    tree = model.tree_
    one_hot_weights = np.eye(n_classes)[y] * weights[:, None]
    paths = model.decision_path(X).toarray().T == 1
    assert_allclose(tree.class_counts, paths @ one_hot_weights, atol=1e-9)
    assert_array_equal(tree.n_node_samples, paths.sum(axis=1))
    for node, rows in enumerate(paths):
        min_cost = find_min_split_cost(X[rows], one_hot_weights[rows], criterion, min_samples_leaf)
        if tree.is_split[node]:
            actual_cost = compute_split_cost(tree.class_counts[node + 1], tree.class_counts[node], criterion)
            assert actual_cost == pytest.approx(min_cost, abs=1e-8)
        else:
            assert min_cost == np.inf or len(set(y[rows])) == 1


@pytest.mark.parametrize(("n_classes", "n_categories"), [(2, 12), (4, 8)])
def test_categorical_split_has_minimum_cost_over_all_subsets(n_classes, n_categories):
    rng = np.random.default_rng(0)
    for _ in range(5):
        X = rng.integers(n_categories, size=(200, 1))
        y = rng.integers(n_classes, size=200)
        histogram = np.eye(n_categories)[X[:, 0]].T @ np.eye(n_classes)[y]
        left_counts = [
            histogram[list(subset)].sum(axis=0)
            for subset_size in range(1, n_categories)
            for subset in combinations(range(n_categories), subset_size)
        ]
        counts = DecisionTreeClassifier(max_depth=1, categorical_features=[0]).fit(X, y).tree_.class_counts
        expected_cost = compute_split_cost(np.array(left_counts), counts[0], "gini").min()
        assert compute_split_cost(counts[1], counts[0], "gini") == pytest.approx(expected_cost)


@pytest.mark.parametrize("n_categories", [40, 400])
def test_multiclass_fit_with_many_categories_gives_one_leaf_per_class(n_categories):
    rng = np.random.default_rng(0)
    X = np.arange(n_categories).repeat(3)[:, None]
    classes = rng.integers(4, size=n_categories)
    model = DecisionTreeClassifier(categorical_features=[0]).fit(X, classes[X[:, 0]])
    assert (model.get_n_leaves(), model.score(X, classes[X[:, 0]])) == (4, 1)


PARAMETER_SETS = [
    {},
    {"criterion": "entropy", "min_samples_leaf": 4, "class_weight": "balanced"},
    {"max_features": 2, "random_state": 1, "max_leaf_nodes": 60},
    {"min_impurity_decrease": 2e-4, "min_weight_fraction_leaf": 0.002, "pruning": "cv"},
]


@pytest.mark.parametrize("parameters", PARAMETER_SETS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("data_type", ["numbers", "mixed"])
def test_tree_is_independent_of_algorithm_threads_memory_limit_and_row_order(data_type, weighted, parameters):
    rng = np.random.default_rng(0)
    X, y = (
        make_numeric_data(rng, 9000, 2 + weighted, 0.05)
        if data_type == "numbers"
        else make_mixed_table(rng, 3000, 3 - weighted)
    )
    weights = rng.random(len(y)) * (rng.random(len(y)) < 0.9) if weighted else None
    model = DecisionTreeClassifier(**parameters).fit(X, y, weights)
    for overrides in (
        {"n_jobs": 1},
        {"algorithm": "flags"},
        {"algorithm": "sliq", "n_jobs": 1},
        {"memory_limit": 32_000_000 + 50 * len(y)},
    ):
        assert_same_tree(model, clone(model).set_params(**overrides).fit(X, y, weights))
    if not weighted and "pruning" not in parameters:
        order = rng.permutation(len(y))
        assert_same_tree(model, clone(model).fit(X[order] if data_type == "numbers" else X.iloc[order], y[order]))


def test_integer_weights_are_equivalent_to_repeated_rows():
    rng = np.random.default_rng(0)
    X, y = make_numeric_data(rng, 500, 3, 0.1)
    weights = rng.integers(4, size=500)
    weighted = DecisionTreeClassifier().fit(X, y, weights)
    repeated = DecisionTreeClassifier().fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert_array_equal(weighted.predict_proba(X), repeated.predict_proba(X))
    for scale in 2.0**-600, 2.0**600:
        assert_array_equal(
            DecisionTreeClassifier().fit(X, y, scale * weights).tree_.class_counts, scale * weighted.tree_.class_counts
        )


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_depth": 4},
        {"max_leaf_nodes": 12},
        {"ccp_alpha": 0.003},
        {"min_impurity_decrease": 0.004, "criterion": "entropy"},
        {"min_samples_split": 0.1},
    ],
)
def test_tree_matches_scikit_learn_without_ties(parameters):
    X, y = make_agrawal(3000, random_state=0)
    actual = DecisionTreeClassifier(**parameters).fit(X, y)
    expected = sklearn.tree.DecisionTreeClassifier(**parameters).fit(X, y)
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X))
    assert_allclose(np.sort(actual.tree_.impurity), np.sort(expected.tree_.impurity), atol=1e-12)
    assert_allclose(actual.feature_importances_, expected.feature_importances_, atol=0.01)
    paths = [model.cost_complexity_pruning_path(X, y) for model in (actual, expected)]
    if "max_depth" in parameters:
        assert_allclose(*([path.ccp_alphas, path.impurities] for path in paths), atol=1e-12)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(
    "values", [1.7e9 + np.arange(300), 10**8 + np.arange(300), 1e-9 * np.arange(300), 1 + np.arange(300) * 2.0**-52]
)
def test_fit_separates_values_that_differ_in_low_order_bits(algorithm, values):
    X = values[:, None]
    y = np.arange(300) // 3 % 2
    assert DecisionTreeClassifier(algorithm=algorithm).fit(X, y).score(X, y) == 1


def test_value_equal_to_exported_threshold_goes_left():
    for pair in np.sort(np.random.default_rng(0).standard_normal((100, 2, 1)), axis=1):
        model = DecisionTreeClassifier().fit(pair, [0, 1])
        threshold = float(export_text(model).split()[3])
        assert_array_equal(model.predict([[threshold], [np.nextafter(threshold, np.inf)]]), [0, 1])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_missing_values_follow_learned_direction_or_larger_child(algorithm):
    model = DecisionTreeClassifier(algorithm=algorithm)
    assert_array_equal(model.fit([[1], [np.nan], [1]], [0, 1, 0]).predict([[np.nan], [1], [7]]), [1, 0, 0])
    for majority_class in 0, 1:
        assert model.fit([[0], [majority_class], [1]], [0, majority_class, 1]).predict([[np.nan]]) == majority_class


def test_deep_tree_fits_pickles_and_exports_without_recursion_error():
    X = np.arange(3000)[:, None]
    y = np.arange(3000) % 2
    model = pickle.loads(pickle.dumps(DecisionTreeClassifier().fit(X, y)))
    assert (model.get_depth(), model.score(X, y)) == (2999, 1)
    assert export_text(model, max_depth=None).count("class") == 3000


@pytest.mark.parametrize(
    "layout", [*data_generators.LAYOUTS, lambda X, _: scipy.sparse.coo_array(X), lambda X, _: X.astype(np.int16)]
)
def test_tree_is_independent_of_memory_layout(layout, tmp_path):
    X, y = make_agrawal(700, random_state=0)
    X = X.round()
    model = DecisionTreeClassifier().fit(X, y)
    other = DecisionTreeClassifier().fit(layout(X, tmp_path), y)
    assert_same_tree(model, other)
    assert_array_equal(model.apply(layout(X, tmp_path)), model.apply(X))


def test_setstate_rejects_corrupted_tree_arrays():
    state = DecisionTreeClassifier().fit(np.eye(3), [0, 1, 2]).__getstate__()
    for name in "feature", "children_right", "level_starts":
        corrupted_arrays = state["_tree_arrays"] | {name: state["_tree_arrays"][name] + 7}
        with pytest.raises(ValueError, match="corrupted"):
            DecisionTreeClassifier().__setstate__(state | {"_tree_arrays": corrupted_arrays})


@pytest.mark.parametrize(
    ("name", "train_rows", "mdl_accuracy", "cv_accuracy"),
    [
        ("dna", slice(2000), 91.7, 92.4),
        ("letter", slice(15_000), 82.6, 85.9),
        ("satimage", slice(4435), 86.2, 86.2),
        ("shuttle", slice(43_500), 99.9, 99.99),
        ("adult", slice(16_281, None), 85.8, 85.7),
        ("covertype_sample", slice(74_369), 84.5, 86.1),
    ],
)
def test_pruned_tree_reaches_reference_accuracy(name, train_rows, mdl_accuracy, cv_accuracy):
    table = pd.read_csv(get_shared_path(f"tables/{name}.csv.gz"))
    test = table.drop(table.index[train_rows])
    label = table.columns[-1]
    scores = [
        100 * DecisionTreeClassifier(pruning=pruning).fit(table[train_rows], label).score(test, test[label])
        for pruning in ("mdl", "cv")
    ]
    assert (np.array(scores) >= np.array([mdl_accuracy, cv_accuracy]) - 0.5).all(), scores


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"splitter": "random"}, [0, 1], "splitter"),
        ({"monotonic_cst": [1, 0]}, [0, 1], "monotonic_cst"),
        ({}, np.eye(2), "multi-output"),
        ({}, [0.5, 1.5], "continuous"),
        ({}, "label", "y must name a column of X"),
        ({"min_samples_leaf": 1.5}, [0, 1], "min_samples_leaf"),
        ({"class_weight": {"0": 2}}, [0, 1], "keys of class_weight must be classes of y"),
        ({"categorical_features": [2]}, [0, 1], "categorical_features must contain feature names"),
        ({"memory_limit": "lots"}, [0, 1], "such as '256MB'"),
    ],
)
def test_fit_rejects_invalid_parameters_and_targets(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeClassifier(**parameters).fit(np.eye(2), y)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("convert", [np.array, pd.DataFrame, scipy.sparse.csr_array])
@pytest.mark.parametrize("weight", [0, 1])
def test_fit_rejects_infinity(algorithm, convert, weight):
    X = np.eye(30)
    X[-1, 1] = -np.inf
    with pytest.raises(ValueError, match="Column 1 of X contains infinity"):
        DecisionTreeClassifier(algorithm=algorithm).fit(convert(X), np.arange(30) % 2, [1] * 29 + [weight])


def test_fit_rejects_infinity_next_to_signaling_nan():
    X = np.array([[np.inf], [np.inf], [0], [1]])
    X.view(np.uint64)[2] = 0x7FF00000000007A2  # R's NA
    with pytest.raises(ValueError, match="Column 0 of X contains infinity"):
        DecisionTreeClassifier().fit(X, [1, 1, 0, 0])


@pytest.mark.parametrize("convert", [np.array, pd.DataFrame])
def test_fit_accepts_infinity_in_categorical_feature(convert):
    X = convert([[0, np.inf], [0, 1.0]])
    assert_array_equal(DecisionTreeClassifier(categorical_features=[1]).fit(X, [0, 1]).predict(X), [0, 1])


def test_fit_rejects_sparse_duplicates_that_sum_to_infinity():
    X = scipy.sparse.csr_array(([1e308, 1e308], [1, 1], [0, 2, 2, 2]), shape=(3, 9))
    with pytest.raises(ValueError, match="Column 1 of X contains infinity"):
        DecisionTreeClassifier().fit(X, [0, 1, 1])


@pytest.mark.parametrize("parameters", [*PARAMETER_SETS, {"max_features": 3, "random_state": 2}])
@pytest.mark.parametrize("seed", range(4))
def test_sparse_input_gives_same_tree_as_dense(seed, parameters):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((500, 60)).round(seed) * (rng.random((500, 60)) < rng.random(60) ** 9)
    X[:, 0] = 7
    X[:, 1] = rng.random(500)
    X[rng.random(X.shape) < 0.01 * (seed % 2)] = np.nan
    y = (X[:, :20] > 0).sum(axis=1) % (2 + seed)
    weights = rng.integers(0, 3, 500) * 0.3 if seed > 1 else None
    sparse = scipy.sparse.csr_array(X)
    model = DecisionTreeClassifier(**parameters)
    expected = clone(model).set_params(algorithm="flags").fit(X, y, weights)
    for rows in sparse, X:
        assert_same_tree(model.fit(rows, y, weights), expected)
    assert_array_equal(model.apply(sparse), model.apply(X))


@pytest.mark.parametrize("convert", [np.float32, np.int16, pd.DataFrame])
def test_per_node_sorting_gives_same_tree_as_presorting(convert):
    rng = np.random.default_rng(0)
    X = convert(rng.standard_normal((700, 90)) * rng.choice([0, 1, 100], 90))
    y = rng.integers(3, size=700)
    model = DecisionTreeClassifier(max_features=4)
    assert_same_tree(model.fit(X, y), clone(model).set_params(algorithm="flags").fit(X, y))


def test_wide_sparse_matrix_fits_without_dense_conversion():
    X = scipy.sparse.csr_array((np.ones(200_000), (np.arange(200_000), np.arange(200_000) % 9 * 100_000)))
    y = np.arange(200_000) % 9
    assert DecisionTreeClassifier().fit(X, y).score(X, y) == 1
