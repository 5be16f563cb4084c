"""Trains a classifier on a CSV file of labeled texts, and explains its predictions. Requires DuckDB and pandas.

python examples/csv_to_explanations.py texts.csv text_column label_column
"""

import sys
import unicodedata

import duckdb
from sklearn.model_selection import train_test_split

from fastml.text import TextClassifier

FILE_FORMAT = (
    "UTF-8 CSV with the header in line 1 (no title above it), and the same line ending and number of fields in "
    "every line (quote a text that contains the separator)"
)
MIN_LABELED_TEXTS = 3


def normalize_names(names):
    """Return `names` without differences of case, Unicode form or outer whitespace: "Sport " equals "sport"."""
    return [unicodedata.normalize("NFKC", name).strip().casefold() for name in names]


if len(sys.argv) != 4:
    sys.exit(__doc__)
path = sys.argv[1]
text_column, label_column = normalize_names(sys.argv[2:])

try:
    # Only the separator is detected.
    table = duckdb.read_csv(
        path, header=True, skiprows=0, quotechar='"', comment="", all_varchar=True, sample_size=-1
    ).df()
except duckdb.Error as error:
    sys.exit(f"{path} must be {FILE_FORMAT}; got: {error}")

table.columns = normalize_names(table.columns)
for column in text_column, label_column:
    if column not in table:
        sys.exit(f"{path} must have a column {column!r}, and be {FILE_FORMAT}; got the columns {list(table)}.")
table = table.fillna("")
table[label_column] = normalize_names(table[label_column])
table = table[(table[label_column] != "") & (table[text_column] != "")]
if len(table) < MIN_LABELED_TEXTS:
    sys.exit(f"{path} must have at least {MIN_LABELED_TEXTS} labeled texts; got {len(table)}.")
train, test = train_test_split(table, random_state=0)

model = TextClassifier(store_texts=True).fit(train[text_column], train[label_column])
print(f"Accuracy {model.score(test[text_column], test[label_column]):.1%} on the {len(test):,} held-out texts")
for text in test[text_column].head(3):
    print(f"\n{text[:100]}\n-> {model.explain(text)}")
