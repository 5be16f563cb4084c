"""Fits a decision tree to a CSV file, prints it as a SQL query, and plots it. Requires DuckDB, pandas and matplotlib.

python examples/csv_to_tree.py table.csv label_column tree.png
"""

import sys

import duckdb
import matplotlib.pyplot as plt
from sklearn.model_selection import train_test_split

from fastml.tree import DecisionTreeClassifier, export_sql, plot_tree

FILE_FORMAT = (
    "UTF-8 CSV with the header in line 1 (no title above it), the same number of fields and the same line ending in "
    "every line, and ISO 8601 dates"
)
# The names of a first column that has no header, which is how pandas and R save the row index.
INDEX_COLUMN_PATTERN = r"column0+|Unnamed: 0"
# DuckDB reads the first number of 01-02-24 as the year 1.
MIN_YEAR = 100

if len(sys.argv) != 4:
    sys.exit(__doc__)
_, input_path, label_name, output_path = sys.argv

try:
    # Only the separator and the column types are detected. The format "auto" is ISO 8601: 01/02/2024 is ambiguous.
    table = duckdb.read_csv(
        input_path,
        header=True,
        skiprows=0,
        quotechar='"',
        comment="",
        na_values=["", "NA", "N/A", "n/a", "#N/A", "NULL", "null"],
        auto_type_candidates=["BIGINT", "DOUBLE", "DATE", "TIMESTAMP", "TIMESTAMPTZ"],
        date_format="auto",
        timestamp_format="auto",
        sample_size=-1,
    ).df()
except duckdb.Error as error:
    sys.exit(f"{input_path} must be {FILE_FORMAT}; got: {error}")

label_column = next((name for name in table if name.casefold() == label_name.strip().casefold()), None)
if label_column is None:
    sys.exit(f"{input_path} must have a column {label_name!r}, and be {FILE_FORMAT}; got the columns {list(table)}.")
for name, dates in table.select_dtypes(["datetime", "datetimetz"]).items():
    if dates.dt.year.max() < MIN_YEAR:
        sys.exit(f"Column {name!r} must have ISO 8601 dates, such as 2024-01-31; got the year {dates.dt.year.max()}.")
# A row index would leak the labels of a sorted file.
if (
    table.columns.str.fullmatch(INDEX_COLUMN_PATTERN)[0]
    and table.columns[0] != label_column
    and table.iloc[:, 0].dropna().is_unique
):
    print(f"-- Ignoring the row index in column {table.columns[0]!r}")
    table = table.iloc[:, 1:]
table = table.dropna(how="all")
if table[label_column].dtype == "str":
    # Labels that differ only in letter case or outer whitespace are one class, with its first spelling.
    labels = table[label_column].str.strip()
    table[label_column] = labels.groupby(labels.str.casefold()).transform("first")

try:
    # Validate the whole table first, so that an error reports its first invalid cell by the row index in the file.
    DecisionTreeClassifier(max_depth=1).fit(table, label_column)
    train, test = train_test_split(table, random_state=0)
    model = DecisionTreeClassifier(max_leaf_nodes=8, pruning="mdl").fit(train, label_column)
    accuracy = model.score(test, test[label_column])
except (TypeError, ValueError) as error:
    sys.exit(f"Cannot fit a tree to {input_path}: {error}")
print(f"-- Accuracy {accuracy:.1%} on the held-out rows")
print(f"SELECT *, {export_sql(model)} AS prediction FROM your_table;")

plt.figure(figsize=(12, 6)).add_axes((0, 0, 1, 1))
plot_tree(model, filled=True, rounded=True, impurity=False)
plt.savefig(output_path, dpi=90)
