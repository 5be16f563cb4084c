import numpy as np
import pytest

from fastml.datasets import load_digit_files


def write_digit_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (directory / name).write_bytes(content)


@pytest.mark.parametrize(
    "content",
    [
        b"011\n100\n",
        b"011\r\n100",
        b"011\r100\r",
        b"\xef\xbb\xbf011\n100\n",
        b"\n011  \n\n100\n \n\n",
        b"0 1 1\n1 0 0\n",
        b"0,1,1\n1,0,0\n,,\n",
        b"0;1;1;\n1;0;0;\n",
        b"0\t1\t1\n1\t0\t0\n",
        b'"0","1","1"\n"1","0","0"\n',
    ],
)
def test_separators_line_endings_and_hidden_files_are_ignored(content, tmp_path):
    write_digit_files(tmp_path, {"4_0.TXT": content, ".DS_Store": b"\0", "._4_0.txt": b"\0"})
    X, y = load_digit_files(tmp_path)
    assert X.tolist() == [[0, 1, 1, 1, 0, 0]]
    assert X.dtype == np.uint8
    assert y.tolist() == [4]


def test_integer_labels_and_numbers_are_sorted_numerically(tmp_path):
    write_digit_files(tmp_path, {"10_0.txt": b"11", "2_10.txt": b"01", "2_9.txt": b"00"})
    X, y = load_digit_files(tmp_path)
    assert X.tolist() == [[0, 0], [0, 1], [1, 1]]
    assert y.tolist() == [2, 2, 10]


def test_labels_are_strings_if_one_is_not_an_integer(tmp_path):
    write_digit_files(tmp_path, {"big_a_1.txt": b"1", "7_1.txt": b"0"})
    _, y = load_digit_files(tmp_path)
    assert y.tolist() == ["7", "big_a"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"01\n01\n011\n", "1_2.txt, line 3: each line must have 2 digits; got 3"),
        (b"01\n0x\n", "1_2.txt, line 2: each digit must be 0 or 1; got 'x'"),
        (b"Digit one\n01\n01\n", "1_2.txt, line 1: each digit must be 0 or 1; got 'D'"),
        ("01\n01\n".encode("utf-16"), "1_2.txt, line 1: the file must be UTF-8"),
        (b"\n", "1_2.txt: the file must contain a grid; got no digits"),
        (b"0101\n", "1_2.txt: the grid must have 2 lines of 2 digits, as in the other files; got 1 of 4"),
    ],
)
def test_invalid_grid_error_names_file_and_cause(content, message, tmp_path):
    write_digit_files(tmp_path, {"1_0.txt": b"01\n01", "1_1.txt": b"01\n01", "1_2.txt": content})
    with pytest.raises(ValueError, match=message):
        load_digit_files(tmp_path)


def test_empty_directory_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="must contain a file named"):
        load_digit_files(tmp_path)


def test_real_digit_directories_load_with_expected_shapes(digit_directories):
    shapes = [load_digit_files(directory)[0].shape for directory in digit_directories]
    assert shapes == [(1934, 1024), (946, 1024)]


def test_file_without_integer_number_is_loaded_only_if_it_is_a_grid(tmp_path):
    (tmp_path / "read_me.txt").write_text("Scanned in May")
    (tmp_path / "4_b.txt").write_text("10\n01")
    _, y = load_digit_files(tmp_path)
    assert y.tolist() == [4]


def test_decoding_error_reports_line_number_with_bom_and_cr_line_endings(tmp_path):
    (tmp_path / "4_0.txt").write_bytes(b"\xef\xbb\xbf0\r1\r\xff")
    with pytest.raises(ValueError, match="line 3"):
        load_digit_files(tmp_path)
