"""Rows stay paired with their labels, weights and radii when Dask does not guarantee their order."""

import itertools
import re
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastml import cluster, neighbors, tree
from fastml.distributed import DecisionTreeClassifier, KMeans, KNeighborsClassifier, NearestNeighbors

N_ROWS = 120
FEATURES = ["a", "b"]
INITIAL_CENTERS = [[0.2, 0.5], [0.8, 0.5]]
CALL_COUNTER = itertools.count()


@pytest.fixture
def table():
    table = pd.DataFrame(np.random.default_rng(0).random((N_ROWS, 2)), columns=FEATURES)
    return table.assign(key=np.arange(N_ROWS), label=(table.a > 0.5).astype(int), weight=table.b**4)


@pytest.fixture
def without_client():
    with dask.config.set({"scheduler": "threads", "num_workers": 2, "dataframe.shuffle.method": "disk"}):
        yield


@pytest.fixture(params=["client", "threads"])
def scheduler(request):
    if request.param == "threads":
        request.getfixturevalue("without_client")


def make_merged_frame(table):
    left = dd.from_pandas(table[[*FEATURES, "key"]], npartitions=3)
    return left.merge(dd.from_pandas(table.drop(columns=FEATURES), npartitions=3), on="key")


def permute_rows(partition):
    return partition.sample(frac=1, random_state=next(CALL_COUNTER))


def take_more_rows_per_call(partition):
    return partition.iloc[[0] * (1 + next(CALL_COUNTER))]


def assert_rows_are_aligned(table, X, y, weights):
    """Assert that every estimator gives the result of the local one on `table`, which has the rows of `X`."""
    rows = table[FEATURES].to_numpy() if isinstance(X, da.Array) else table[FEATURES]
    for model in DecisionTreeClassifier(max_depth=2).fit(X, y, weights), KNeighborsClassifier(1).fit(X, y):
        assert_array_equal(model.predict(rows), table.label)
        assert model.score(X, y, weights) == pytest.approx(1)

    model = DecisionTreeClassifier().fit(rows, table.b > 0.5)
    assert model.score(X, y, weights) == pytest.approx(model.score(rows, table.label, table.weight))

    model = KMeans(2, init=INITIAL_CENTERS, max_iter=2).fit(X, sample_weight=weights)
    expected = cluster.KMeans(2, init=INITIAL_CENTERS, max_iter=2).fit(rows, sample_weight=table.weight)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert model.score(X, sample_weight=weights) == pytest.approx(expected.score(rows, sample_weight=table.weight))

    indices = NearestNeighbors().fit(rows).radius_neighbors(X, weights, return_distance=False)
    expected = neighbors.NearestNeighbors().fit(rows).radius_neighbors(rows, table.weight, return_distance=False)
    assert sorted(map(sorted, indices)) == sorted(map(sorted, expected))


@pytest.mark.parametrize(
    ("scheduler", "array_count"),
    [("threads", 0), ("threads", 1), ("threads", 3), ("client", 1)],
    indirect=["scheduler"],
)
def test_columns_of_merged_frame_stay_aligned(table, scheduler, array_count):
    frame = make_merged_frame(table)
    columns = [frame[FEATURES], frame.label, frame.weight]
    columns[:array_count] = [column.to_dask_array() for column in columns[:array_count]]
    assert_rows_are_aligned(table, *columns)


@pytest.mark.parametrize("is_array", [False, True])
def test_source_with_another_order_in_each_computation_stays_aligned(table, without_client, is_array):
    if is_array:
        data = da.from_array(table.to_numpy(), chunks=(40, -1))
        data = data.map_blocks(lambda block: permute_rows(pd.DataFrame(block)).to_numpy(), meta=data._meta)
        assert_rows_are_aligned(table, data[:, :2], data[:, 3].astype(int), data[:, 4])
    else:
        frame = dd.from_pandas(table, npartitions=3).map_partitions(permute_rows, meta=table.head(0))
        assert_rows_are_aligned(table, frame[FEATURES], frame.label, frame.weight)


def test_label_column_and_repartitioned_labels_of_shuffled_frame_stay_aligned(table, without_client):
    frame = dd.from_pandas(table, npartitions=4).shuffle("key")
    labeled_frame = frame[[*FEATURES, "label"]]
    model = DecisionTreeClassifier(max_depth=1).fit(labeled_frame, "label")
    assert model.score(labeled_frame, "label") == 1
    assert model.score(frame[FEATURES], frame.label.repartition(npartitions=3)) == 1


def test_shuffle_with_empty_partitions_adds_no_column(table, without_client):
    frame = dd.from_pandas(table[[*FEATURES, "label"]], npartitions=5).shuffle("label")
    assert DecisionTreeClassifier().fit(frame, "label").feature_names_in_.tolist() == FEATURES


def test_arrays_of_differently_partitioned_merges_are_rejected(table, scheduler, tmp_path):
    # Dask reads a narrow selection of Parquet columns in fewer partitions, and merges into that many.
    extra_columns = {f"extra_{index}": table.a for index in range(12)}
    dd.from_pandas(table.assign(**extra_columns), npartitions=8).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path).merge(dd.from_pandas(table[["key"]], npartitions=2), on="key", broadcast=False)
    X = frame[[*FEATURES, *extra_columns]]
    with pytest.raises(ValueError, match=r"X and y must have their rows in the same order.*partition counts"):
        KNeighborsClassifier(1).fit(X.to_dask_array(), frame.label.to_dask_array())
    assert (
        DecisionTreeClassifier(max_depth=1)
        .fit(X, frame.label)
        .score(table.assign(**extra_columns)[X.columns], table.label)
        == 1
    )


def test_undefined_order_is_rejected_for_lazy_results_and_local_labels(table, without_client):
    frame = make_merged_frame(table)
    model = DecisionTreeClassifier().fit(table[FEATURES], table.label)
    for call in (
        lambda: model.predict(frame[FEATURES]),
        lambda: model.score(frame[FEATURES], table.label),
        lambda: KNeighborsClassifier().fit(frame[FEATURES].to_dask_array(), table.label),
        lambda: NearestNeighbors().fit(table[FEATURES]).kneighbors(frame[FEATURES]),
    ):
        with pytest.raises(ValueError, match=r"X must have a fixed order of rows.*persist\(\)"):
            call()


@pytest.mark.parametrize("method", ["persist", "sort_values", "set_index"])
def test_lazy_predictions_match_frame_with_fixed_order(table, without_client, method):
    frame = make_merged_frame(table)
    frame = frame.persist() if method == "persist" else getattr(frame, method)("key")
    labels = frame.label.compute()
    model = DecisionTreeClassifier().fit(frame[FEATURES], labels)
    assert_array_equal(model.predict(frame[FEATURES]).compute(), labels)


def test_lazy_predictions_match_merged_frame_with_client(table):
    frame = make_merged_frame(table)
    model = DecisionTreeClassifier().fit(table[FEATURES], table.label)
    assert_array_equal(model.predict(frame[FEATURES]).compute(), frame.compute().label)


def test_partition_whose_row_count_changes_is_rejected(table, without_client):
    frame = dd.from_pandas(table, npartitions=1)
    frame = frame.map_partitions(take_more_rows_per_call, meta=table.head(0))
    with pytest.raises(ValueError, match=r"must have the same rows in each computation; got a partition of \d+ rows"):
        DecisionTreeClassifier().fit(frame[FEATURES], frame.label)


def test_score_reads_each_partition_twice_and_holds_few_at_once(table):
    n_partitions = 20
    references = []
    live_counts = []

    def read_partition(index):
        partition = table.copy()
        references.append(weakref.ref(partition))
        live_counts.append(sum(reference() is not None for reference in references))
        return partition

    model = DecisionTreeClassifier().fit(table[FEATURES], table.label)
    with dask.config.set({"scheduler": "synchronous", "dataframe.convert-string": False}):
        frame = dd.from_map(read_partition, range(n_partitions), meta=table.head(0), enforce_metadata=False)
        assert model.score(frame[FEATURES], frame.label, frame.weight) == pytest.approx(1)
    assert len(references) == 2 * n_partitions
    assert max(live_counts) <= 3


@pytest.mark.parametrize(
    ("radius", "message"),
    [
        (-np.ones(N_ROWS), "radius must be"),
        (np.ones(7), "radius must have 120 rows"),
        (np.ones((N_ROWS, 1)), "1 dimension"),
    ],
)
def test_invalid_dask_radii_are_rejected(table, without_client, radius, message):
    X = da.from_array(table[FEATURES].to_numpy(), chunks=(50, 2))
    with pytest.raises(ValueError, match=message):
        NearestNeighbors().fit(X).radius_neighbors(X, da.from_array(radius, chunks=30))


CLASSIFIER_PAIRS = [
    (DecisionTreeClassifier, tree.DecisionTreeClassifier),
    (KNeighborsClassifier, neighbors.KNeighborsClassifier),
]


def to_dask_series(series):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_pandas(series, npartitions=3)


@pytest.mark.parametrize(("model_class", "local_class"), CLASSIFIER_PAIRS)
@pytest.mark.parametrize(
    "classes", [(2**60, 2**60 + 1), (False, True), ("a", "b"), (pd.Interval(0, 1), pd.Interval(1, 2))]
)
def test_object_labels_give_local_result(table, without_client, model_class, local_class, classes):
    labels = pd.Series([classes[label] for label in table.label], dtype=object)
    X = dd.from_pandas(table[FEATURES], npartitions=2)
    model = model_class().fit(X, to_dask_series(labels))
    expected = local_class().fit(table[FEATURES], labels)
    assert_array_equal(model.classes_, expected.classes_, strict=True)
    assert model.score(X, to_dask_series(labels)) == pytest.approx((expected.predict(table[FEATURES]) == labels).mean())


@pytest.mark.parametrize(("model_class", "local_class"), CLASSIFIER_PAIRS)
@pytest.mark.parametrize("dtype", ["object", "string[pyarrow]", "category", "Int64", "boolean"])
def test_null_label_raises_local_error(table, without_client, model_class, local_class, dtype):
    valid_labels = table.label.astype(dtype)
    labels = valid_labels.where(table.key != 100)
    X = dd.from_pandas(table[FEATURES], npartitions=2)
    with pytest.raises(ValueError, match=r"missing|NaN") as local_error:
        local_class().fit(table[FEATURES], labels)
    with pytest.raises(ValueError, match=re.escape(str(local_error.value))):
        model_class().fit(X, to_dask_series(labels))
    with pytest.raises(ValueError, match=r"missing|NaN"):
        model_class().fit(X, valid_labels).score(X, to_dask_series(labels))
