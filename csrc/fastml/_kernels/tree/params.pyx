"""The stopping criteria of tree growth, and the bit layout of attribute-list entries."""
cimport cython

cdef double xlogx_table[XLOGX_TABLE_SIZE]
cdef int x
xlogx_table[0] = 0
for x in range(1, XLOGX_TABLE_SIZE):
    xlogx_table[x] = x * log(x)


@cython.final
cdef class TreeConfig:
    """Owns the `TreeParams` for growing a tree on `n_rows` rows with the given `GrowthParameters`.

    Every sum of `weights` must be exact, so that no class count depends on the order of the rows. Ranks and row
    indices each take the bit length of `n_rows + 2`, and together with the label they must fit in 64 bits.
    """

    def __init__(self, parameters, n_rows, weights):
        self.params.n_classes = parameters.n_classes
        self.params.uses_entropy = parameters.uses_entropy
        self.params.max_depth = parameters.max_depth
        self.params.max_features = parameters.max_features
        self.params.min_samples_split = parameters.min_samples_split
        self.params.min_samples_leaf = parameters.min_samples_leaf
        self.params.min_weight_leaf = parameters.min_weight_leaf
        self.params.min_gain = parameters.min_gain
        self.weights = weights
        if weights is None:
            self.params.weights = NULL
            self.params.xlogx_table = xlogx_table
        else:
            self.params.weights = &self.weights[0]
            self.params.xlogx_table = NULL
        self.params.label_bits = max(1, int(parameters.n_classes - 1).bit_length())
        self.params.rank_shift = self.params.label_bits + int(n_rows + 2).bit_length()
        self.params.missing_rank = ~<uint64_t>0 >> self.params.rank_shift
