"""Export of decision trees as text, Graphviz source and plots."""

import datetime
import re
import shutil
import subprocess
from decimal import Decimal
from itertools import combinations
from uuid import UUID
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import sklearn.tree
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from fastml.tree import DecisionTreeClassifier, export_graphviz, export_text, plot_tree
from tests.tree.data_generators import make_mixed_table

TABLE, CLASS_INDICES = make_mixed_table(np.random.default_rng(0), 900)
LABELS = np.array(["it's", 'a "b"', "$x_1$ \\N"])[CLASS_INDICES]


def test_export_text_formats_categories_dates_and_missing_values():
    table = pd.DataFrame(
        {"day": pd.to_datetime(["2020-01-01", "2020-01-05"] * 3), "pet": ["cat", "cat", "dog", "dog", None, "dog"]}
    )
    assert export_text(DecisionTreeClassifier().fit(table, list("abcccc"))).splitlines() == [
        "|--- pet in {'cat'}",
        "|   |--- day < 2020-01-03",
        "|   |   |--- class: a",
        "|   |--- day >= 2020-01-03",
        "|   |   |--- class: b",
        "|--- pet not in {'cat'} or missing",
        "|   |--- class: c",
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2**60, 2**60 + 1], "x <= 1152921504606846976"),
        ([Decimal("1.00000000000000000001"), Decimal("1.00000000000000000002")], "x <= 1.00000000000000000001"),
        (np.array([1_700_000_000 * 10**9, 1_700_000_000 * 10**9 + 1], "M8[ns]"), "x < 2023-11-14 22:13:20.000000001"),
        (pd.to_datetime(["2020-01-01", "2020-01-05"], utc=True), "x < 2020-01-03 UTC"),
        (pd.PeriodIndex(["2020-04", "2020-05"], freq="M"), "x < 2020-04-16"),
        ([datetime.time(8), datetime.time(9)], "x < 08:30:00"),
        (pd.to_timedelta([-2, -1], unit="us"), "x < -0.000001 s"),
        (pd.Categorical(["low", "high"], ["low", "high"], ordered=True), "x <= 'low'"),
        ([b"a", b"b"], "in {b'"),
        ([UUID(int=1), UUID(int=2)], "in {'00000000-0000-0000-0000-00000000000"),
    ],
)
def test_text_and_diagrams_show_exact_conditions_for_every_column_type(values, expected):
    model = DecisionTreeClassifier().fit(pd.DataFrame({"x": values}), [0, 1])
    plot_text = plot_tree(model, ax=Figure().subplots())[0].get_text().replace("\n", " ")
    for text in export_text(model), export_graphviz(model), plot_text:
        assert expected in text


@pytest.mark.skipif(not shutil.which("dot"), reason="requires Graphviz")
def test_export_graphviz_escapes_special_characters():
    names = TABLE.iloc[:, :1].dropna()
    model = DecisionTreeClassifier().fit(names, names.iloc[:, 0].replace("", "\\N"))
    dot_source = export_graphviz(model, filled=True, leaves_parallel=True)
    process = subprocess.run(["dot", "-Tsvg"], input=dot_source, capture_output=True, text=True, check=True)
    text = "".join(ElementTree.fromstring(process.stdout).itertext())
    assert not process.stderr
    assert all(expected in text for expected in ['the "name"', "\\N", *set(names.iloc[:, 0])])


UNUSUAL_TEXTS = {
    "long": "b" * 20_000,
    "long non-ASCII": "\N{GRINNING FACE}\N{CJK UNIFIED IDEOGRAPH-4E2D}" * 10_000,
    "many lines": "a\n" * 20_000,
    "backslashes": "\\" * 20_001,
    "control characters": "".join(map(chr, [*range(32), *range(127, 160)])),
    "invalid in XML": "\ud800 \ufffe \uffff",
    "markup": "&foo; &#1; &#xD800; <b> ]]> --> $\\frac$ \\G",
}


def fit_tree_with_text(text):
    """Return a tree that has `text` in a category and a class."""
    X = np.array([["a"], ["a"], [text]], object)
    return DecisionTreeClassifier(categorical_features=[0]).fit(X, X[:, 0])


@pytest.mark.skipif(not shutil.which("dot"), reason="requires Graphviz")
@pytest.mark.parametrize("text", UNUSUAL_TEXTS.values(), ids=UNUSUAL_TEXTS)
def test_export_graphviz_renders_any_text_as_well_formed_svg(text):
    dot_source = export_graphviz(fit_tree_with_text(text), feature_names=[f"first{text}last"])
    process = subprocess.run(["dot", "-Tsvg"], input=dot_source.encode(), capture_output=True, check=True)
    rendered_text = "".join(ElementTree.fromstring(process.stdout).itertext())
    assert not process.stderr
    assert "first" in rendered_text
    assert "last not in {" in rendered_text or "last in {" in rendered_text


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("text", UNUSUAL_TEXTS.values(), ids=UNUSUAL_TEXTS)
def test_plot_tree_renders_any_text_as_well_formed_svg(text, tmp_path):
    figure = Figure()
    plot_tree(fit_tree_with_text(text), feature_names=[text], ax=figure.subplots())
    figure.savefig(tmp_path / "tree.svg")
    ElementTree.parse(tmp_path / "tree.svg")


def test_fill_colors_match_scikit_learn():
    X = np.arange(9)[:, None]
    y = [0, 0, 0, 0, 1, 1, 1, 2, 2]
    options = {"filled": True, "fill_colors": ["tab:red", "#12ab34", (0.1, 0.5, 0.9)]}
    reference = sklearn.tree.export_graphviz(sklearn.tree.DecisionTreeClassifier().fit(X, y), **options)
    expected = re.findall('fillcolor="(.*?)"', reference)
    model = DecisionTreeClassifier().fit(X, y)
    assert re.findall('fillcolor="(.*?)"', export_graphviz(model, **options)) == expected
    boxes = plot_tree(model, ax=Figure().subplots(), **options)
    assert [to_hex(box.get_bbox_patch().get_facecolor()) for box in boxes] == expected
    assert export_graphviz(model, fill_colors=options["fill_colors"]) == export_graphviz(model)


@pytest.mark.parametrize("fill_colors", [["r"], ["r", "no such color"], "rg", 2])
def test_invalid_fill_colors_are_rejected(fill_colors):
    with pytest.raises(ValueError, match="fill_colors must be a list of 2 matplotlib colors"):
        export_graphviz(DecisionTreeClassifier().fit([[0], [1]], [0, 1]), fill_colors=fill_colors)


def test_plot_tree_boxes_do_not_overlap():
    figure = Figure((16, 8))
    boxes = plot_tree(DecisionTreeClassifier().fit(TABLE, LABELS), max_depth=4, filled=True, ax=figure.subplots())
    figure.draw_without_rendering()
    extents = [box.get_bbox_patch().get_window_extent() for box in boxes]
    assert len(extents) > 20
    assert not any(first.overlaps(second) for first, second in combinations(extents, 2))
