METRIC_TYPES: dict[str, int]

class Metric:
    name: str
    p: float
    n_dims: int
    has_embedding: bool
    has_euclidean_norm: bool
    def __init__(self, name: str, n_features: int, p: float = 2) -> None: ...
