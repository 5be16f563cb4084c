"""Seeded training data for trees, and an assertion that two trees are equal."""

import numpy as np
import pandas as pd
from numpy.testing import assert_array_equal


def make_numeric_data(rng, n_rows, n_classes, missing_fraction=0.0):
    """Return a matrix with a feature for each code path of sorting and binning, and its labels."""
    signal = rng.standard_normal(n_rows)
    X = np.column_stack(
        [
            signal + rng.standard_normal(n_rows),
            (signal + rng.standard_normal(n_rows)).round(),
            (40 * signal + 80 * rng.standard_normal(n_rows)).round(),
            1.7e9 + 1e-5 * (signal + rng.standard_normal(n_rows)),
            rng.standard_normal(n_rows) * 10.0 ** rng.integers(-300, 300, n_rows),
            np.where(rng.random(n_rows) < 0.7, rng.choice([0.0, -0.0], n_rows), signal),
            rng.random(n_rows) < 0.1,
            np.ones(n_rows),
        ]
    )
    y = np.digitize(signal + 0.5 * rng.standard_normal(n_rows), np.linspace(-1, 1, n_classes + 1)[1:-1])
    X[rng.random(X.shape) < missing_fraction * (1 + (y[:, None] + np.arange(8)) % 2)] = np.nan
    return X, y


def make_mixed_table(rng, n_rows, n_classes=3):
    """Return a data frame with missing values in text, boolean, date and numeric columns, and its labels.

    The text includes quotes, many categories and infrequent categories.
    """
    y = rng.integers(n_classes, size=n_rows)

    def draw_correlated_codes(n_values):
        return (rng.integers(n_values, size=n_rows) + y * rng.integers(n_values // 2 + 1, size=n_rows)) % n_values

    def add_missing_values(values):
        return pd.Series(values).mask(rng.random(n_rows) < 0.04 * (1 + y))

    start = np.datetime64("2020-01-01", "us")
    return pd.DataFrame(
        {
            'the "name"': add_missing_values(
                np.array(["O'Neil", 'say "hi"', "back\\slash", "", "<b>&amp;", "x'); DROP TABLE t;--"])[
                    draw_correlated_codes(6)
                ]
            ),
            "town": add_missing_values([f"town {code}" for code in draw_correlated_codes(30)]),
            "street": add_missing_values([f"street {code}" for code in draw_correlated_codes(n_rows // 3)]),
            "member": add_missing_values(draw_correlated_codes(2) == 0).astype("boolean"),
            "day": add_missing_values(start + draw_correlated_codes(400) * np.timedelta64(1, "D")),
            "moment": add_missing_values(start + draw_correlated_codes(300) * np.timedelta64(250, "ms")),
            "price": add_missing_values((draw_correlated_codes(900) / 10).astype(np.float32)),
            "count": draw_correlated_codes(20),
        }
    ), y


def assert_same_tree(expected, actual):
    for name, values in expected.tree_.arrays.items():
        assert_array_equal(actual.tree_.arrays[name], values, name)
