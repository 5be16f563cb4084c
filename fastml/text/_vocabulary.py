"""The vocabulary and the term counts of the training texts.

scikit-learn's vectorizers sort the vocabulary in one call, which delays Ctrl-C by seconds for millions of terms.
"""

import heapq
import itertools
from array import array
from collections import Counter, defaultdict

import numpy as np
from scipy.sparse import csr_array, get_index_dtype

from fastml._core.threads import Executor
from fastml._core.typing import Matrix
from fastml._search import copy_to_csr
from fastml.text._tokens import tokenize

# Sorting this many strings takes about 0.2 s.
_MAX_TERMS_PER_SORT = 1 << 18


def count_terms(texts: list[str], executor: Executor) -> tuple[list[str], Matrix]:
    """Return the sorted terms of `texts`, and a float64 CSR matrix of the count of each term in each text.

    The indices of each row are sorted, so that they do not reveal the order of the text's terms.
    """
    id_by_term: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    term_ids = array("i")
    counts = array("i")
    indptr = [0]
    for text in texts:
        text_counts = Counter(tokenize(text))
        term_ids.fromlist(list(map(id_by_term.__getitem__, text_counts)))
        counts.fromlist(list(text_counts.values()))
        indptr.append(len(counts))

    sorted_runs = [sorted(run) for run in itertools.batched(id_by_term, _MAX_TERMS_PER_SORT, strict=False)]
    terms = list(heapq.merge(*sorted_runs))
    column_by_id = np.empty(len(terms), np.int32)
    column_by_id[[id_by_term[term] for term in terms]] = np.arange(len(terms))
    columns = column_by_id[np.asarray(term_ids)]
    # scipy keeps int32 columns only if `indptr` is int32 too.
    index_dtype = get_index_dtype(maxval=len(counts))
    matrix = csr_array((np.asarray(counts), columns, np.array(indptr, index_dtype)), shape=(len(texts), len(terms)))
    return terms, copy_to_csr(matrix, executor, ordered=True)
