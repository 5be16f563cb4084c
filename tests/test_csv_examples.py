"""The examples that read a CSV file give the same output for its common variants, or a message that names the cause."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
TABLE_CSV = "size,day,label\n" + "".join(
    f"{index % 7}.5,2024-01-{index % 28 + 1:02},{'yes' if index % 28 < 14 else 'no'}\n" for index in range(112)
)
TEXTS_CSV = "text,label\n" + 6 * (
    "#1 striker scored a late goal,yes\n'Penalty' goal won the match,yes\nBank shares fell,no\nBank sold shares,no\n"
)
CSV_BY_EXAMPLE = {"tree": TABLE_CSV, "explanations": TEXTS_CSV}

VARIANTS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "bom_and_crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "header_case": lambda text: text.replace("label", " LABEL"),
    "label_case": lambda text: text.removesuffix("no\n") + "NO \n",
    "empty_rows": lambda text: text.replace("no\n", "no\n\n", 1) + "," * text.split("\n")[0].count(",") + "\n",
}


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_example(name, text, encoding="utf-8"):
        path = tmp_path / "input.csv"
        path.write_bytes(text.encode(encoding))
        arguments = ["label", str(tmp_path / "tree.png")] if name == "tree" else ["text", "label"]
        monkeypatch.setattr(sys, "argv", [name, str(path), *arguments])
        runpy.run_path(str(EXAMPLES_DIRECTORY / f"csv_to_{name}.py"))
        return capsys.readouterr().out

    yield run_example
    plt.close("all")


@pytest.mark.parametrize("name", CSV_BY_EXAMPLE)
def test_variants_give_output_of_clean_file(run_example, name):
    expected = run_example(name, CSV_BY_EXAMPLE[name])
    assert "Accuracy 100.0%" in expected
    for variant, transform in VARIANTS.items():
        assert run_example(name, transform(CSV_BY_EXAMPLE[name])) == expected, variant


def test_explanations_name_terms(run_example):
    assert "Terms: " in run_example("explanations", TEXTS_CSV)


def test_tree_compares_iso_dates_as_dates(run_example, tmp_path):
    output = run_example("tree", TABLE_CSV)
    assert "2024-01-1" in output
    assert " IN (" not in output
    assert (tmp_path / "tree.png").stat().st_size


def test_tree_ignores_saved_row_index(run_example):
    header, *rows = TABLE_CSV.splitlines()
    text = f",{header}\n" + "".join(f"{index},{row}\n" for index, row in enumerate(rows))
    notice, output = run_example("tree", text).split("\n", 1)
    assert "Ignoring the row index" in notice
    assert output == run_example("tree", TABLE_CSV)


@pytest.mark.parametrize("name", CSV_BY_EXAMPLE)
@pytest.mark.parametrize(
    ("prefix", "suffix", "encoding", "message"),
    [
        ("Sales report\n", "", "utf-8", "no title above it"),
        ("Sales report,,\n", "", "utf-8", "no title above it"),
        ("", "1,2,3,4,5\n", "utf-8", "number of fields"),
        ("", "", "utf-16", "UTF-8"),
    ],
)
def test_unreadable_file_exits_with_cause(run_example, name, prefix, suffix, encoding, message):
    with pytest.raises(SystemExit, match=message):
        run_example(name, prefix + CSV_BY_EXAMPLE[name] + suffix, encoding)


@pytest.mark.parametrize("replacement", [r"\1-01-24", r"\1/01/2024 10:00:00"])
def test_tree_rejects_dates_that_are_not_iso(run_example, replacement):
    with pytest.raises(SystemExit, match="ISO 8601 dates"):
        run_example("tree", re.sub(r"2024-01-(\d\d)", replacement, TABLE_CSV))


def test_tree_names_cell_that_is_not_a_number(run_example):
    rows = "".join(f"{'#DIV/0!' if index == 30 else index / 4},{index > 50}\n" for index in range(100))
    with pytest.raises(SystemExit, match=r"'size'.*#DIV/0!"):
        run_example("tree", "size,label\n" + rows)
