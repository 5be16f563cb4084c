"""The chain of migrations that converts a saved state of any released format to the current one.

A migration receives the state of one estimator, and the public paths of its class and base classes. The state of
an unfitted estimator holds only parameters. Nested estimators are migrated by their own `__setstate__`.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from fastml._core.large_integers import has_large_integers

type State = dict[str, Any]

_CANOPY_RENAMES = {"_members": "_canopy_indices", "_starts": "_canopy_offsets"}
_REPRESENTATION_RENAMES = {"_rows": "_fit_X"}
_SHARDED_NEIGHBORS_RENAMES = {"_starts": "_shard_offsets", "_compiled": "_has_compiled_metric"}
_FORMAT_2_RENAMES = {
    "fastml.cluster.Canopy": _CANOPY_RENAMES,
    "fastml.cluster.DensityCanopy": _CANOPY_RENAMES,
    "fastml.cluster.MSTClustering": {"_powers": "_score_exponents"},
    "fastml.distributed.KNeighborsClassifier": _SHARDED_NEIGHBORS_RENAMES,
    "fastml.distributed.NearestNeighbors": _SHARDED_NEIGHBORS_RENAMES,
    "fastml.neighbors.ClusterIndex": {
        "_k": "_n_neighbors",
        "_tuned_on": "_tuned_instruction_set",
        "_merges": "_deduplicate",
        "_shortlist": "_shortlist_size",
        "_axes": "_components",
        "_members": "_list_indices",
        "_starts": "_list_offsets",
    },
    "fastml.neural.NeuralCodes": {
        "_design": "_architecture",
        "_offsets": "_mean",
        "_divisors": "_scale",
        "_weights": "_state_dict",
    },
    "fastml.text.CCNDLRCClassifier": _REPRESENTATION_RENAMES,
    "fastml.text.CNDLRCClassifier": _REPRESENTATION_RENAMES,
    "fastml.text.CRCClassifier": _REPRESENTATION_RENAMES,
    "fastml.text.GuidedLRCClassifier": {**_REPRESENTATION_RENAMES, "_columns": "_used_columns", "_code": "_coef"},
    "fastml.text.SRCClassifier": _REPRESENTATION_RENAMES,
    "fastml.text.TextClassifier": {"_sharpness": "_inverse_temperature"},
    "fastml.tree.DecisionTreeClassifier": {
        "_kinds": "_feature_types",
        "_arrays": "_tree_arrays",
        "_entropy": "_uses_entropy",
    },
}


def migrate_tree_arrays(arrays: State) -> State:
    """Return a tree's arrays under their current keys. A separately pickled `tree_` has no format version."""
    return _rename_keys(arrays, {"saw_missing": "has_missing", "counts": "class_counts"})


def _migrate_1_to_2(class_paths: Collection[str], state: State) -> State:
    for class_path in class_paths:
        state = _rename_keys(state, _FORMAT_2_RENAMES.get(class_path, {}))
    if "n_features_in_" in state and "_tree_arrays" not in state:
        state["_rounds_large_integers"] = True
        if state.get("_fit_X") is not None and has_large_integers(state["_fit_X"]):
            state["_fit_X"] = state["_fit_X"].astype(float)
    if "fastml.cluster.MSTClustering" in class_paths:
        state["min_cluster_size"] = 1
        if "labels_" in state:
            state["_min_cluster_size"] = 1
    if "fastml.cluster.DensityCanopy" in class_paths:
        state["radius"] = "mean"
    if "_tree_arrays" in state:
        state["_tree_arrays"] = migrate_tree_arrays(state["_tree_arrays"])
        state["_feature_subtypes"] = ["unknown"] * len(state["_feature_types"])
        state["_ordered_categories"] = [None] * len(state["_feature_types"])
        state["_threshold_residuals"] = {}
        state["_column_labels"] = None
    if "weights" in state and "n_samples_fit_" in state:  # A fitted k-neighbors classifier or regressor.
        state["_shares_ties"] = False
    if "fastml.text.GuidedLRCClassifier" in class_paths and "classes_" in state:
        state["_center"] = None
    if "fastml.text.TextClassifier" in class_paths:
        state["store_texts"] = "_texts" in state
        if "classes_" in state:
            state["_tokenizer_version"] = 1
            state["_repeat_inverse_temperature"] = state["_inverse_temperature"]
    return state


# Entry i converts format i + 1 to format i + 2.
_MIGRATIONS: tuple[Callable[[Collection[str], State], State], ...] = (_migrate_1_to_2,)
FORMAT_VERSION = len(_MIGRATIONS) + 1


def check_format_version(version: Any) -> int:
    """Return `version`, or raise ValueError if this release cannot read that format."""
    if version is None:
        raise ValueError("The saved state has no _format_version. A custom __getstate__ must call the inherited one.")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version!r}, but this fastml reads formats 1 to {FORMAT_VERSION}. "
            "If a later release saved it, upgrade fastml."
        )
    return version


def migrate_state(estimator_class: type, state: State, version: int) -> State:
    """Convert `state`, which an instance of `estimator_class` saved in format `version`, to the current format."""
    class_paths = [f"{cls.__module__}.{cls.__name__}" for cls in estimator_class.__mro__]
    for migrate in _MIGRATIONS[version - 1 :]:
        state = migrate(class_paths, state)
    return state


def _rename_keys(state: State, renames: Mapping[str, str]) -> State:
    return {renames.get(name, name): value for name, value in state.items()}
