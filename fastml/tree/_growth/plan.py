"""Selection of the growth algorithm and the storage, from `algorithm` and `memory_limit`."""

import math
from contextlib import closing
from typing import Any

import numpy as np

from fastml._core.threads import Executor
from fastml._core.typing import Array
from fastml.tree._data.storage import DiskStorage, Storage, parse_memory_limit
from fastml.tree._growth.attribute_lists import AttributeLists
from fastml.tree._growth.depth_first import grow_depth_first
from fastml.tree._growth.level_wise import LocalLevelWiseGrower
from fastml.tree._growth.sparse import BYTES_PER_NONZERO, grow_sparse
from fastml.tree._growth.training_data import GrowerOutput, TrainingData, make_root_node

ALGORITHMS = ("auto", "sprint", "flags", "sliq")

# The memory that cannot be moved to disk.
_RESIDENT_BYTES_PER_ROW = {"auto": 4, "sprint": 1, "flags": 4, "sliq": 8}
_BUFFER_BYTES = 32_000_000
_BYTES_PER_CATEGORY = 400
_FLOAT64_BYTES = 8
# "sprint" on a subset of the rows copies their indices, labels and weights, and each thread copies a column.
_SUBSET_BYTES_PER_ROW = 20

# The memory per row of depth-first growth: an entry and a bin per feature, the label and the weight, and scratch.
_DEPTH_FIRST_BYTES_PER_VALUE = 9
_DEPTH_FIRST_FIXED_BYTES_PER_ROW = 40
_THREAD_BYTES_PER_ROW = 16

# The part of the buffers that can hold categories, or the state of a level's nodes.
_SPARE_BUFFER_BYTES = _BUFFER_BYTES / 4
_MAX_LEVEL_BYTES = 1 << 28
# The fraction of the available memory that one subtree may use for depth-first growth.
_SUBTREE_MEMORY_FRACTION = 0.8


class GrowthPlan:
    """The memory budget for growing trees on a table of the given `shape`.

    `has_weights` says whether the rows are weighted, and `may_exclude_rows` whether a tree may be grown on a subset
    of them. Raises ValueError if `memory_limit` is below the memory that must stay resident.
    """

    def __init__(
        self,
        algorithm: str,
        memory_limit: Any,
        temp_dir: Any,
        shape: tuple[int, int],
        executor: Executor,
        *,
        has_weights: bool,
        may_exclude_rows: bool,
    ) -> None:
        self.algorithm = algorithm
        self.temp_dir = temp_dir
        self.executor = executor
        n_rows, n_columns = shape
        limit_bytes = math.inf if memory_limit is None else parse_memory_limit(memory_limit)

        resident_bytes_per_row = _RESIDENT_BYTES_PER_ROW[algorithm]
        if has_weights:
            resident_bytes_per_row += _FLOAT64_BYTES
        if may_exclude_rows and algorithm == "sprint":
            resident_bytes_per_row += _SUBSET_BYTES_PER_ROW + _THREAD_BYTES_PER_ROW * executor.n_threads
        resident_bytes = _BUFFER_BYTES + n_rows * resident_bytes_per_row
        self.available_bytes = limit_bytes - resident_bytes
        if self.available_bytes < 0:
            raise ValueError(
                f"memory_limit must be at least {math.ceil(resident_bytes / 1e6)}MB for {n_rows:,} rows "
                f"({resident_bytes_per_row} bytes per row and {_BUFFER_BYTES // 10**6}MB of buffers); "
                f"got {memory_limit!r}."
            )

        self.depth_first_bytes_per_row = (
            _DEPTH_FIRST_BYTES_PER_VALUE * n_columns
            + _DEPTH_FIRST_FIXED_BYTES_PER_ROW
            + _THREAD_BYTES_PER_ROW * min(executor.n_threads, n_columns)
        )
        # A copy of each column is included, because data frames and datasets may need one.
        in_memory_bytes = n_rows * (self.depth_first_bytes_per_row + _FLOAT64_BYTES * n_columns)
        self.uses_disk = in_memory_bytes > self.available_bytes
        self.max_categories = (self.available_bytes + _SPARE_BUFFER_BYTES) / _BYTES_PER_CATEGORY

    def open_storage(self) -> closing[Storage]:
        return closing(DiskStorage(self.temp_dir) if self.uses_disk else Storage())

    def grow_tree(self, data: TrainingData, row_mask: Array | None, seed: int) -> GrowerOutput:
        """Grow an unpruned tree on the rows of `data` in `row_mask`, or on all rows if it is None."""
        root, class_counts = make_root_node(data.labels, data.weights, row_mask, data.parameters.n_classes)
        root["seed"] = seed
        nnz = data.table.get_nnz_if_sparse() if self.algorithm in ("auto", "sprint") else None
        is_sparse = nnz is not None and BYTES_PER_NONZERO * nnz < self.available_bytes
        with self.open_storage() as storage:
            if is_sparse or self.algorithm == "sprint" or (self.algorithm == "auto" and not self.uses_disk):
                selected_data = data if row_mask is None else data.select_rows(np.flatnonzero(row_mask))
                if is_sparse:
                    return grow_sparse(selected_data, root, class_counts, self.executor)
                return grow_depth_first(selected_data, root, class_counts, storage, self.executor)

            lists = AttributeLists(data, storage, self.executor, use_class_list=self.algorithm == "sliq")
            working_bytes = int(min(self.available_bytes / 2 + _SPARE_BUFFER_BYTES, _MAX_LEVEL_BYTES))
            grower = LocalLevelWiseGrower(data, row_mask, lists, working_bytes, self.executor)
            del lists  # The grower frees the lists before it grows the subtrees, so it must hold the only reference.
            max_in_memory_rows = 0
            if self.algorithm == "auto":
                subtree_bytes = _SUBTREE_MEMORY_FRACTION * self.available_bytes
                max_in_memory_rows = int(subtree_bytes / self.depth_first_bytes_per_row)
            return grower.grow_tree(root, class_counts, max_in_memory_rows)
