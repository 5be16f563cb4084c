"""Runs superkmeans, whose newest wheel is for Python 3.13, in a separate interpreter.

Standard input is a stream of pickles: X, then (n_clusters, n_iterations) for each fit. The centers of each fit are
pickled to standard output.
"""

import pickle
import sys

from superkmeans import SuperKMeans

X = pickle.load(sys.stdin.buffer)
while sys.stdin.buffer.peek(1):
    n_clusters, n_iterations = pickle.load(sys.stdin.buffer)
    params = {"hierarchical": False, "sampling_fraction": 1.0, "max_points_per_cluster": len(X)}
    model = SuperKMeans(n_clusters, X.shape[1], iters=n_iterations, early_termination=False, **params)
    pickle.dump(model.train(X), sys.stdout.buffer)
    sys.stdout.buffer.flush()
