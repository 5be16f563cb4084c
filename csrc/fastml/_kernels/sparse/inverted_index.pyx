"""An inverted index that computes a query's dot product with every row, visiting only rows that share a term with it.

A term is a column that some indexed row stores. A rare term has a posting list, and a frequent one a dense table row.
"""
cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset

from fastml._kernels.core.arithmetic cimport ceil_div, round_up
from fastml._kernels.core.simd cimport prefetch, simd
from fastml._kernels.core.sorting cimport quickselect

cdef enum:
    PREFETCH_DISTANCE = 12           # In terms.
    VECTOR_VALUES = 8                # float64 values in the widest vector, and in a cache line.
    DENSE_TERM_DIVISOR = 8           # A term is dense if it occurs in more than n_rows / DENSE_TERM_DIVISOR rows.
    SPARSE_RESULT_DIVISOR = 6        # A result can be sparse with fewer than n_rows / SPARSE_RESULT_DIVISOR postings.
    L1_BLOCK_VALUES = 3000           # A block of the dense table of this size stays in the L1 cache.
    BLOCK_ROWS_MULTIPLE = 32
    L2_TABLE_VALUES = 1 << 15        # A smaller dense table stays in the L2 cache, so queries need no batching.
    MAX_BATCH_VALUES = 1 << 19       # The dense sums of a batch take at most 4 MB.
    BUCKETS_PER_RANK = 4             # `bound_kth_smallest` takes the minima of BUCKETS_PER_RANK * k buckets.
    MIN_HASH_BITS = 4
    INITIAL_SLOTS_PER_VALUE = 3
    MAX_INITIAL_SLOTS = 1 << 16
    MAX_DIRECT_FEATURES = 1 << 29    # Keeps the slot count of a direct-address table within 2^31.

# 2^32 divided by the golden ratio, for Fibonacci hashing.
cdef uint32_t FIBONACCI_MULTIPLIER = 0x9E3779B1U


cdef inline Py_ssize_t get_padded_size(Py_ssize_t n_rows) noexcept nogil:
    """Return the capacity of an array of `n_rows` products: whole vectors, plus one for stores past the end."""
    return round_up(n_rows + VECTOR_VALUES, VECTOR_VALUES)


@cython.final
cdef class DotProductAccumulator:
    """One thread's buffers for the dot products of a query with up to `n_rows` rows."""

    def __init__(self, Py_ssize_t n_rows):
        cdef Py_ssize_t capacity = get_padded_size(n_rows)
        self.memory = Buffer(capacity * (2 * sizeof(double) + 2 * sizeof(int32_t)))
        self.scratch = Buffer(0)
        self.batch_dense_sums = Buffer(0)
        self.batch_term_ids = Buffer(0)
        self.values = <double*>self.memory.data
        self.sparse_sums = self.values + capacity
        self.selected_indices = <int32_t*>(self.values + 2 * capacity)
        self.row_indices = self.selected_indices + capacity

    cdef double bound_kth_smallest(self, double* scores, Py_ssize_t k) except? -1 nogil:
        """Return an upper bound, usually tight, of the `k`-th smallest of `scores[:n_values]`.

        Return infinity if there are fewer than `k` scores.
        """
        cdef double bound = simd.bound_kth_smallest64(scores, self.n_values, k)
        if bound < INFINITY or self.n_values < k:
            return bound
        # The SIMD kernel gave no bound. Use the k-th smallest of the minima of interleaved buckets.
        cdef Py_ssize_t n_buckets = min(BUCKETS_PER_RANK * k, self.n_values)
        cdef double* minima = <double*>self.scratch.reserve(n_buckets * sizeof(double))
        cdef Py_ssize_t i, block
        memcpy(minima, scores, n_buckets * sizeof(double))
        for block in range(1, ceil_div(self.n_values, n_buckets)):
            for i in range(min(n_buckets, self.n_values - block * n_buckets)):
                minima[i] = min(minima[i], scores[block * n_buckets + i])
        return quickselect(minima, n_buckets, k)


# Maps columns to term ids, by linear probing in 2^bits slots.
cdef struct HashTable:
    HashSlot* slots
    int bits
    uint32_t multiplier


cdef inline HashTable get_hash_table(InvertedIndex index) noexcept nogil:
    return HashTable(<HashSlot*>index.hash_slots.data, index.hash_bits, index.hash_multiplier)


cdef inline HashSlot* get_initial_slot(HashTable table, int32_t column) noexcept nogil:
    """Return the slot at which the probe sequence of `column` starts."""
    return table.slots + ((<uint32_t>column * table.multiplier) >> (32 - table.bits))


cdef inline HashSlot* find_slot(HashTable table, int32_t column) noexcept nogil:
    """Return the slot that holds `column`, or else the empty slot in which it would be inserted."""
    cdef HashSlot* slot = get_initial_slot(table, column)
    while (slot.column != column) & (slot.term_id != 0):
        slot = table.slots + ((slot - table.slots + 1) & ((<int64_t>1 << table.bits) - 1))
    return slot


cdef inline void scatter_add(const int32_t* rows, const double* values, Py_ssize_t n_postings, double weight,
                             double* sums) noexcept nogil:
    """Add `weight * values[i]` to `sums[rows[i]]` for each of `n_postings` postings.

    `rows` has no duplicates, so four sums can be loaded before any is stored.
    """
    cdef Py_ssize_t i
    cdef double sum0, sum1, sum2, sum3
    for i in range(0, n_postings - 3, 4):
        prefetch(values + i + 32)  # Four cache lines ahead.
        prefetch(rows + i + 48)    # Three cache lines ahead.
        sum0 = sums[rows[i]] + weight * values[i]
        sum1 = sums[rows[i + 1]] + weight * values[i + 1]
        sum2 = sums[rows[i + 2]] + weight * values[i + 2]
        sum3 = sums[rows[i + 3]] + weight * values[i + 3]
        sums[rows[i]] = sum0
        sums[rows[i + 1]] = sum1
        sums[rows[i + 2]] = sum2
        sums[rows[i + 3]] = sum3
    for i in range(n_postings // 4 * 4, n_postings):
        sums[rows[i]] += weight * values[i]


@cython.final
cdef class InvertedIndex:
    """An index of `rows`, none of which may store a column twice. If `rows` is None, call `build` before use.

    Columns are hashed, so memory is proportional to the number of stored values and not to `n_features`.
    """

    def __init__(self, CsrView rows=None):
        self.hash_slots = Buffer(0)
        self.posting_lists = Buffer(0)
        self.posting_rows = Buffer(0)
        self.posting_values = Buffer(0)
        self.dense_table = Buffer(0)
        self.value_term_ids = Buffer(0)
        if rows is not None:
            with nogil:
                self.build(rows, NULL, rows.n_rows)
            self.value_term_ids = None

    cdef int build(self, CsrView rows, const int32_t* row_indices, Py_ssize_t n_rows) except -1 nogil:
        """Index the `n_rows` rows in `row_indices`, or the first `n_rows` if that is NULL. Fill `value_term_ids`."""
        cdef Py_ssize_t i, k
        cdef SparseRow row
        cdef Py_ssize_t n_values = 0
        for i in range(n_rows):
            n_values += rows.get_row(row_indices[i] if row_indices else i).n_values

        # Size the hash table. With more than two slots per column, it is addressed directly and has no collisions.
        cdef int hash_bits = MIN_HASH_BITS
        while 1 << hash_bits < min(INITIAL_SLOTS_PER_VALUE * n_values, MAX_INITIAL_SLOTS):
            hash_bits += 1
        if rows.n_features <= min(n_values, MAX_DIRECT_FEATURES):
            while <int64_t>1 << hash_bits <= 2 * rows.n_features:
                hash_bits += 1
        cdef bint is_direct = <int64_t>1 << hash_bits > 2 * rows.n_features
        self.hash_multiplier = <uint32_t>1 << (32 - hash_bits) if is_direct else FIBONACCI_MULTIPLIER
        self.n_rows = n_rows
        self.n_terms = 1
        self.hash_bits = 0
        self.resize_hash_table(hash_bits)
        (<PostingList*>self.posting_lists.data)[0] = PostingList(0, 0, -1)

        # Assign the term ids, and count each term's occurrences.
        cdef int32_t* term_ids = <int32_t*>self.value_term_ids.reserve(n_values * sizeof(int32_t))
        for i in range(n_rows):
            row = rows.get_row(row_indices[i] if row_indices else i)
            self.assign_term_ids(row, term_ids)
            term_ids += row.n_values

        # Allocate a posting list or a row of the dense table to each term.
        cdef PostingList* posting_lists = <PostingList*>self.posting_lists.data
        cdef Py_ssize_t n_dense_terms = 0
        cdef Py_ssize_t n_postings = 0
        cdef Py_ssize_t n_occurrences
        for i in range(self.n_terms):
            n_occurrences = posting_lists[i].n_postings
            if n_occurrences > max(1, n_rows // DENSE_TERM_DIVISOR):
                posting_lists[i] = PostingList(0, 0, n_dense_terms)
                n_dense_terms += 1
            else:
                posting_lists[i] = PostingList(n_postings, 0, -1)
                n_postings += n_occurrences
        cdef int32_t* posting_rows = <int32_t*>self.posting_rows.reserve(n_postings * sizeof(int32_t))
        cdef double* posting_values = <double*>self.posting_values.reserve(n_postings * sizeof(double))
        cdef Py_ssize_t cached_rows = round_up(L1_BLOCK_VALUES // (n_dense_terms + 1) + 1, BLOCK_ROWS_MULTIPLE)
        cdef Py_ssize_t block_rows = min(cached_rows, round_up(n_rows + 1, VECTOR_VALUES))
        self.n_dense_terms = n_dense_terms
        self.block_rows = block_rows
        cdef Py_ssize_t table_size = round_up(n_rows, block_rows) * n_dense_terms
        cdef double* dense_table = <double*>self.dense_table.reserve(table_size * sizeof(double))
        memset(dense_table, 0, table_size * sizeof(double))

        # Copy the values.
        cdef double* table_column
        cdef PostingList* posting_list
        cdef int64_t position
        term_ids = <int32_t*>self.value_term_ids.data
        for i in range(n_rows):
            row = rows.get_row(row_indices[i] if row_indices else i)
            table_column = dense_table + i // block_rows * block_rows * n_dense_terms + i % block_rows
            for k in range(row.n_values):
                prefetch(posting_lists + term_ids[min(k + PREFETCH_DISTANCE, row.n_values - 1)])
                posting_list = posting_lists + term_ids[k]
                if posting_list.dense_index >= 0:
                    table_column[posting_list.dense_index * block_rows] = row.values[k]
                else:
                    position = posting_list.offset + posting_list.n_postings
                    posting_rows[position] = i
                    posting_values[position] = row.values[k]
                    posting_list.n_postings += 1
            term_ids += row.n_values
        return 0

    cdef int assign_term_ids(self, SparseRow row, int32_t* term_ids) except -1 nogil:
        """Write the id of each column of `row` to `term_ids`, and count the occurrence. New columns get new ids."""
        # Keep the load factor at most 1/2. A direct-address table, whose multiplier is even, never grows.
        while self.hash_multiplier & 1 and 2 * (self.n_terms + row.n_values) > <int64_t>1 << self.hash_bits:
            self.resize_hash_table(self.hash_bits + 1)
        cdef HashTable table = get_hash_table(self)
        cdef PostingList* posting_lists = <PostingList*>self.posting_lists.data
        cdef int32_t n_terms = self.n_terms
        cdef int32_t term_id, is_new
        cdef HashSlot* slot
        cdef Py_ssize_t k
        for k in range(row.n_values):
            prefetch(get_initial_slot(table, row.columns[min(k + PREFETCH_DISTANCE, row.n_values - 1)]))
            slot = find_slot(table, row.columns[k])
            # `is_new` is unpredictable, so the insertion has no branch.
            is_new = slot.term_id == 0
            term_id = slot.term_id | (n_terms & -is_new)
            posting_lists[n_terms].n_postings = 0
            posting_lists[term_id].n_postings += 1
            slot[0] = HashSlot(row.columns[k], term_id)
            term_ids[k] = term_id
            n_terms += is_new
        self.n_terms = n_terms
        return 0

    cdef int resize_hash_table(self, int hash_bits) except -1 nogil:
        """Rehash the terms into 2^hash_bits slots, and reserve posting lists for half as many terms."""
        cdef Py_ssize_t n_slots = <int64_t>1 << hash_bits
        cdef Py_ssize_t n_old_slots = <int64_t>1 << self.hash_bits if self.hash_bits else 0
        cdef PostingList* posting_lists = <PostingList*>self.posting_lists.reserve(
            (n_slots // 2 + 2) * sizeof(PostingList)
        )
        cdef HashSlot* slots = <HashSlot*>self.hash_slots.data
        cdef Py_ssize_t i
        # `dense_index` is not assigned yet, so it holds each term's column while the slots are cleared.
        for i in range(n_old_slots):
            posting_lists[slots[i].term_id].dense_index = slots[i].column
        slots = <HashSlot*>self.hash_slots.reserve(n_slots * sizeof(HashSlot))
        self.hash_bits = hash_bits
        memset(slots, 0, n_slots * sizeof(HashSlot))
        cdef int32_t column
        for i in range(1, self.n_terms):
            column = posting_lists[i].dense_index
            find_slot(get_hash_table(self), column)[0] = HashSlot(column, i)
        return 0

    cdef void find_term_ids(self, SparseRow query, int32_t* term_ids) noexcept nogil:
        """Write the id of each column of `query` to `term_ids`, and prefetch the headers of their posting lists.

        Slots, headers and postings all miss the cache, so each is read in a separate loop that prefetches the next.
        """
        cdef HashTable table = get_hash_table(self)
        cdef Py_ssize_t k
        for k in range(min(query.n_values, PREFETCH_DISTANCE)):
            prefetch(get_initial_slot(table, query.columns[k]))
        for k in range(query.n_values):
            prefetch(get_initial_slot(table, query.columns[min(k + PREFETCH_DISTANCE, query.n_values - 1)]))
            term_ids[k] = find_slot(table, query.columns[k]).term_id
            prefetch(<PostingList*>self.posting_lists.data + term_ids[k])

    cdef int compute_batch_dense_sums(self, CsrView queries, Py_ssize_t start, Py_ssize_t stop, double scale,
                                      DotProductAccumulator out) except -1 nogil:
        """Store in `out` the term ids and the dense terms' sums of `scale * queries[start:stop]`.

        Each block of the dense table is read from memory once for the whole batch.
        """
        cdef Py_ssize_t n_queries = stop - start
        cdef Py_ssize_t sums_stride = get_padded_size(self.n_rows)
        cdef Py_ssize_t i, k
        out.batch_start = start
        out.batch_stop = stop
        out.batch_term_offsets[0] = 0
        for i in range(n_queries):
            out.batch_term_offsets[i + 1] = out.batch_term_offsets[i] + queries.get_row(start + i).n_values
        cdef Py_ssize_t n_values = out.batch_term_offsets[n_queries]
        cdef int32_t* term_ids = <int32_t*>out.batch_term_ids.reserve(n_values * sizeof(int32_t))
        cdef double* weights = <double*>out.scratch.reserve((n_values + 1) * (sizeof(double) + sizeof(int32_t)))
        cdef int32_t* dense_indices = <int32_t*>(weights + n_values + 1)
        cdef double* sums = <double*>out.batch_dense_sums.reserve(n_queries * sums_stride * sizeof(double))

        # List the dense terms of each query.
        cdef Py_ssize_t dense_offsets[MAX_BATCH_SIZE + 1]
        cdef Py_ssize_t n_dense = 0
        cdef SparseRow query
        dense_offsets[0] = 0
        for i in range(n_queries):
            query = queries.get_row(start + i)
            self.find_term_ids(query, term_ids)
            for k in range(query.n_values):
                weights[n_dense] = scale * query.values[k]
                dense_indices[n_dense] = (<PostingList*>self.posting_lists.data)[term_ids[k]].dense_index
                n_dense += dense_indices[n_dense] >= 0
            dense_offsets[i + 1] = n_dense
            term_ids += query.n_values

        cdef Py_ssize_t block_start = 0
        cdef double* block_sums
        while block_start < self.n_rows:
            for i in range(n_queries):
                n_dense = dense_offsets[i + 1] - dense_offsets[i]
                if n_dense > 0:
                    block_sums = sums + i * sums_stride + block_start
                    for k in range(BLOCK_ROWS_MULTIPLE // VECTOR_VALUES):
                        prefetch(block_sums + self.block_rows + k * VECTOR_VALUES)
                    simd.sparse_gemv(
                        <double*>self.dense_table.data + block_start * self.n_dense_terms, self.block_rows,
                        dense_indices + dense_offsets[i], weights + dense_offsets[i], n_dense,
                        min(self.block_rows, self.n_rows - block_start), block_sums,
                    )
            block_start += self.block_rows
        return 0

    cdef int compute_products_batched(self, CsrView queries, Py_ssize_t query_index, Py_ssize_t query_stop,
                                      double scale, bint allow_sparse, DotProductAccumulator out) except -1 nogil:
        """Call `compute_products` for `queries[query_index]` and all rows, batching the dense terms of later queries.

        The caller visits the queries in order, up to `query_stop`.
        """
        cdef Py_ssize_t batch_size = min(query_stop - query_index, MAX_BATCH_VALUES // self.n_rows, MAX_BATCH_SIZE)
        if not out.batch_start <= query_index < out.batch_stop:
            if batch_size < 2 or self.n_dense_terms * self.n_rows < L2_TABLE_VALUES:
                return self.compute_products(queries.get_row(query_index), NULL, scale, self.n_rows, allow_sparse, out)
            self.compute_batch_dense_sums(queries, query_index, query_index + batch_size, scale, out)
        cdef Py_ssize_t batch_index = query_index - out.batch_start
        cdef int32_t* term_ids = <int32_t*>out.batch_term_ids.data + out.batch_term_offsets[batch_index]
        cdef double* dense_sums = <double*>out.batch_dense_sums.data + batch_index * get_padded_size(self.n_rows)
        return self.compute_products(
            queries.get_row(query_index), term_ids, scale, self.n_rows, allow_sparse, out, dense_sums
        )

    cdef int compute_products(self, SparseRow query, const int32_t* term_ids, double scale, Py_ssize_t row_stop,
                              bint allow_sparse, DotProductAccumulator out, double* dense_sums=NULL) except -1 nogil:
        """Store in `out` the dot products of `scale * query` with the rows in `range(row_stop)`.

        If `row_stop < n_rows`, `query` must be indexed row `row_stop`. `term_ids` and `dense_sums` are the query's
        precomputed term ids and dense terms' sums, or NULL. With `allow_sparse`, the result may list only the nonzero
        products. Identical rows get identical products.
        """
        cdef Py_ssize_t capacity = query.n_values + 1
        cdef double* sparse_weights = <double*>out.scratch.reserve(
            capacity * (2 * sizeof(double) + sizeof(void*) + 2 * sizeof(int32_t))
        )
        cdef double* dense_weights = sparse_weights + capacity
        cdef const PostingList** query_lists = <const PostingList**>(dense_weights + capacity)
        cdef int32_t* dense_indices = <int32_t*>(query_lists + capacity)
        if not term_ids:
            self.find_term_ids(query, dense_indices + capacity)
            term_ids = dense_indices + capacity

        # Partition the terms without branches. Skip the lists that hold no posting but the query's own.
        cdef const PostingList* posting_lists = <PostingList*>self.posting_lists.data
        cdef const PostingList* posting_list
        cdef int is_query_indexed = row_stop < self.n_rows
        cdef Py_ssize_t n_lists = 0
        cdef Py_ssize_t n_dense = 0
        cdef Py_ssize_t n_postings = 0
        cdef Py_ssize_t i, k
        cdef double weight
        for k in range(query.n_values):
            posting_list = posting_lists + term_ids[k]
            weight = scale * query.values[k]
            sparse_weights[n_lists] = weight
            dense_weights[n_dense] = weight
            query_lists[n_lists] = posting_list
            dense_indices[n_dense] = posting_list.dense_index
            n_lists += posting_list.n_postings > is_query_indexed
            n_dense += posting_list.dense_index >= 0
            n_postings += posting_list.n_postings

        # Initialize the sums with the dense terms' part, or with zeros.
        out.n_values = row_stop
        out.is_sparse = allow_sparse and n_dense == 0 and n_postings * SPARSE_RESULT_DIVISOR < row_stop
        out.values = dense_sums if dense_sums and n_dense else <double*>out.memory.data
        cdef double* sums = out.sparse_sums if out.is_sparse else out.values
        if out.is_sparse and not out.is_sparse_sums_zeroed:
            memset(sums, 0, self.n_rows * sizeof(double))
            out.is_sparse_sums_zeroed = True
        elif not (out.is_sparse or n_dense):
            memset(sums, 0, row_stop * sizeof(double))
        cdef Py_ssize_t block_start = 0
        if n_dense and not dense_sums:
            while block_start < row_stop:
                simd.sparse_gemv(
                    <double*>self.dense_table.data + block_start * self.n_dense_terms, self.block_rows, dense_indices,
                    dense_weights, n_dense, min(self.block_rows, row_stop - block_start), sums + block_start,
                )
                block_start += self.block_rows

        # Add the postings.
        cdef const int32_t* rows
        cdef const double* values
        cdef const PostingList* upcoming_list
        for k in range(n_lists):
            rows = <int32_t*>self.posting_rows.data + query_lists[k].offset
            values = <double*>self.posting_values.data + query_lists[k].offset
            weight = sparse_weights[k]
            upcoming_list = query_lists[min(k + PREFETCH_DISTANCE // 2, n_lists - 1)]
            prefetch(<int32_t*>self.posting_rows.data + upcoming_list.offset)
            prefetch(<double*>self.posting_values.data + upcoming_list.offset)
            prefetch(<double*>self.posting_values.data + upcoming_list.offset + upcoming_list.n_postings - 1)
            if is_query_indexed:
                for i in range(query_lists[k].n_postings):
                    if rows[i] >= row_stop:
                        break
                    sums[rows[i]] += weight * values[i]
            else:
                scatter_add(rows, values, query_lists[k].n_postings, weight, sums)
        if not out.is_sparse:
            return 0

        # Gather the nonzero sums. Resetting each one restores the zeros, and lists a row only once.
        cdef int32_t* result_rows = out.row_indices
        cdef double* result_values = out.values
        cdef Py_ssize_t n_found = 0
        cdef int32_t row
        cdef double product
        for k in range(n_lists):
            rows = <int32_t*>self.posting_rows.data + query_lists[k].offset
            for i in range(query_lists[k].n_postings):
                row = rows[i]
                product = sums[row]
                sums[row] = 0
                result_rows[n_found] = row
                result_values[n_found] = product
                n_found += product != 0
        out.n_values = n_found
        return 0
