"""The base estimator, serialization, input validation and the thread pool."""
