"""Depth-first search of a k-d tree or a ball tree."""
from libc.stdint cimport INT64_MAX, int64_t, uint16_t, uint64_t

from fastml._kernels.core.buffer cimport Buffer
from fastml._kernels.core.points cimport Points
from fastml._kernels.core.simd cimport MAX_PANEL_ROWS, TREE_FANOUT, pop_lowest_bit, prefetch, simd
from fastml._kernels.search.constants cimport DOUBLES_PER_CACHE_LINE, LOAD_SCRATCH_ROWS, NORM_UNDERFLOW_BOUND
from fastml._kernels.search.reducer cimport QueryState, Reducer
from fastml._kernels.search.spatial_tree cimport SpatialTree

cdef enum:
    LEVELS_PER_FRAME = 3  # log2(TREE_FANOUT)
    MAX_STACK_DEPTH = 22  # Sufficient for 64 levels.
    WORK_PER_FRAME = 16  # The two corners of TREE_FANOUT boxes, counted as points.
    CELL_BITS = 16  # A cell is a uint16.
    PREFETCH_DISTANCE = 2


# Non-negative floats have the same order as their bit patterns.
cdef union PackedBound:
    double value
    int64_t bits


cdef struct StackFrame:
    # The lower bound of the norm for each child, with the child's index in the lowest bits. INT64_MAX means visited.
    PackedBound bounds[TREE_FANOUT]
    Py_ssize_t block


cdef inline double get_padded_threshold(Reducer reducer, const QueryState* state) noexcept nogil:
    """Return `state.threshold` with a margin for the rounding and underflow of float64 norms."""
    return state.threshold * (1 + 2 * reducer.relative_error) + NORM_UNDERFLOW_BOUND


cdef inline Py_ssize_t scan_leaf(
    Reducer reducer, QueryState* state, SpatialTree tree, const double* query, Py_ssize_t leaf
) except -1 nogil:
    """Add the points of `leaf` that may be within the threshold to `state`, and return the size of the leaf."""
    cdef double norms[MAX_PANEL_ROWS]
    cdef Py_ssize_t leaf_start = tree.leaf_offsets[leaf]
    cdef Py_ssize_t stop = tree.leaf_offsets[leaf + 1]
    # Starting on a cache line halves the cost of the loads. `leaf_mask` excludes the points before the leaf.
    cdef Py_ssize_t start = leaf_start & -<Py_ssize_t>DOUBLES_PER_CACHE_LINE
    cdef uint64_t leaf_mask = ~<uint64_t>0 << (leaf_start - start)
    cdef uint64_t row_mask
    cdef int line, lane
    for line in range(MAX_PANEL_ROWS // DOUBLES_PER_CACHE_LINE):
        prefetch(&tree.order[0] + start + line * DOUBLES_PER_CACHE_LINE)
    while start < stop:
        row_mask = leaf_mask & simd.compute_leaf_norms(
            tree.norm, query, &tree.columns[0, start], tree.columns.shape[1], tree.n_dims,
            min(stop - start, MAX_PANEL_ROWS), get_padded_threshold(reducer, state), norms,
        )
        while row_mask:
            lane = pop_lowest_bit(&row_mask)
            reducer.add_candidate_by_norm(state, tree.order[start + lane], norms[lane])
        start += MAX_PANEL_ROWS
        leaf_mask = ~<uint64_t>0
    return stop - leaf_start


cdef inline void init_stack_frame(
    StackFrame* frame, SpatialTree tree, const double* query, Py_ssize_t block, double shrink_factor
) noexcept nogil:
    """Fill `frame` with the lower bounds from `query` to the nodes of `block`. `shrink_factor` covers rounding."""
    cdef int child
    frame.block = block
    simd.compute_node_bounds(
        tree.norm, query, &tree.bound_blocks[block, 0], tree.n_dims, shrink_factor, <double*>frame.bounds
    )
    for child in range(TREE_FANOUT):
        frame.bounds[child].bits = (frame.bounds[child].bits & -TREE_FANOUT) | child


cdef Py_ssize_t traverse_tree(
    Reducer reducer, QueryState* state, SpatialTree tree, const double* query
) except -1 nogil:
    """Visit the nodes that may be within the threshold of `query`, nearest child first.

    Return the number of points and box corners that were read.
    """
    cdef StackFrame stack[MAX_STACK_DEPTH]
    cdef StackFrame* frame = stack
    cdef StackFrame* leaf_frame = stack + tree.depth // LEVELS_PER_FRAME
    # Block 0 holds the first three levels. Start from the one that is a whole number of frames above the leaves.
    cdef Py_ssize_t first_node = 1 << (tree.depth % LEVELS_PER_FRAME)
    cdef double shrink_factor = 1 - reducer.relative_error
    cdef Py_ssize_t n_visits = 0
    cdef Py_ssize_t node, child
    cdef PackedBound nearest
    init_stack_frame(frame, tree, query, 0, shrink_factor)
    for child in range(TREE_FANOUT):
        if not first_node <= child < 2 * first_node:
            frame.bounds[child].bits = INT64_MAX
    while True:
        nearest.bits = INT64_MAX
        for child in range(TREE_FANOUT):
            nearest.bits = min(nearest.bits, frame.bounds[child].bits)
        # The bits of INT64_MAX are a NaN, so this also holds when every child has been visited.
        if not nearest.value <= get_padded_threshold(reducer, state):
            if frame == stack:
                return n_visits
            frame -= 1
            continue
        child = nearest.bits & (TREE_FANOUT - 1)
        frame.bounds[child].bits = INT64_MAX
        node = frame.block * TREE_FANOUT + child
        if frame == leaf_frame:
            n_visits += scan_leaf(reducer, state, tree, query, node - (<Py_ssize_t>1 << tree.depth))
        else:
            frame += 1
            init_stack_frame(frame, tree, query, node, shrink_factor)
            n_visits += WORK_PER_FRAME


def search_tree(Reducer reducer, SpatialTree tree, const int64_t[::1] query_indices):
    """Search `tree` for the queries at `query_indices`, and return the number of points and box corners read."""
    cdef Buffer scratch = Buffer(LOAD_SCRATCH_ROWS * tree.n_dims * sizeof(double))
    cdef Py_ssize_t total_visits = 0
    cdef Py_ssize_t i, n_visits
    cdef const double* query
    reducer.allocate_states(1)
    with nogil:
        for i in range(query_indices.shape[0]):
            if i + PREFETCH_DISTANCE < query_indices.shape[0]:
                reducer.queries.prefetch_row(query_indices[i + PREFETCH_DISTANCE])
            reducer.begin_query(reducer.states, query_indices[i])
            query = reducer.queries.load(query_indices[i], <double*>scratch.data)
            n_visits = traverse_tree(reducer, reducer.states, tree, query)
            reducer.end_query(reducer.states)
            reducer.record_work(n_visits * tree.n_dims)
            total_visits += n_visits
    return total_visits


def find_query_cells(SpatialTree tree, Points queries, uint16_t[::1] cells, Py_ssize_t start, Py_ssize_t stop):
    """Set `cells[start:stop]` to the subtree that contains each query. Sorting by cell groups nearby queries."""
    cdef Buffer scratch = Buffer(LOAD_SCRATCH_ROWS * tree.n_dims * sizeof(double))
    cdef Py_ssize_t n_levels = min(tree.depth, CELL_BITS)
    cdef Py_ssize_t i, _level, node
    cdef const double* query
    with nogil:
        for i in range(start, stop):
            query = queries.load(i, <double*>scratch.data)
            node = 1
            for _level in range(n_levels):
                node = 2 * node + (query[tree.split_columns[node]] >= tree.split_values[node])
            cells[i] = node
