"""Less common spellings of numbers and dates are not read as categories, and mixed columns export exactly."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from fastml.tree import DecisionTreeClassifier, export_sql

DAYS = pd.date_range("2024-01-01", periods=40)
DATE_FORMATS = ["%Y年%m月%d日", "%Y%m%dT%H%M%S", "%d/%b/%Y:%H:%M:%S +0000"]
COLUMNS = [DAYS.strftime(date_format) for date_format in DATE_FORMATS]
COLUMNS += [[template.format(index) for index in range(1, 41)] for template in ("{} 999.12", "₹{}.12", "{}.12 kg")]


@pytest.mark.parametrize("cells", COLUMNS, ids=range(len(COLUMNS)))
def test_numbers_and_dates_as_text_are_rejected(cells):
    with pytest.raises(ValueError, match="Column 'x' must have a numeric or temporal dtype"):
        DecisionTreeClassifier().fit(pd.DataFrame({"x": cells}), np.arange(40) >= 20)


def test_sql_matches_whole_floats_in_a_mixed_column():
    cells = ["a", 2.0, 3]
    model = DecisionTreeClassifier().fit(pd.DataFrame({"c": np.array(cells * 4, object)}), [0, 1, 2] * 4)
    with closing(sqlite3.connect(":memory:")) as connection:
        query = f"SELECT {export_sql(model)} FROM (SELECT ? AS c)"
        assert [connection.execute(query, [cell]).fetchone()[0] for cell in cells] == [0, 1, 2]
