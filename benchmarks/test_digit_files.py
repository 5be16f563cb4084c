"""The textbook exercise, end to end: read the digit files, then classify one image per call."""

from collections import Counter

import numpy as np

from fastml.datasets import load_digit_files
from fastml.neighbors import KNeighborsClassifier


def count_errors_with_fastml(training_directory, test_directory):
    model = KNeighborsClassifier(3).fit(*load_digit_files(training_directory))
    images, labels = load_digit_files(test_directory)
    return sum(model.predict(image[None])[0] != label for image, label in zip(images, labels, strict=True))


def parse_digit_files(directory):
    """Return the images and labels in `directory`, parsed one character at a time."""
    paths = sorted(directory.iterdir())
    images = np.zeros((len(paths), 1024))
    for image, path in zip(images, paths, strict=True):
        for row, line in enumerate(path.read_text().split()):
            for column, character in enumerate(line):
                image[32 * row + column] = int(character)
    return images, [int(path.name.partition("_")[0]) for path in paths]


def count_errors_with_numpy(training_directory, test_directory):
    """Count the errors of the textbook method: tile the query, subtract, sort all distances, and vote among three."""
    X, y = parse_digit_files(training_directory)
    n_errors = 0
    for image, label in zip(*parse_digit_files(test_directory), strict=True):
        distances = np.sqrt(np.square(np.tile(image, (len(X), 1)) - X).sum(axis=1))
        n_errors += Counter(y[row] for row in distances.argsort()[:3]).most_common(1)[0][0] != label
    return n_errors


def test_load_and_classify_digit_files(compare_runtimes, digit_directories):
    def check_error_count(n_errors, library):
        assert 10 <= n_errors <= 12

    compare_runtimes(
        "Read the digit files, classify one image per call",
        lambda: count_errors_with_fastml(*digit_directories),
        {"textbook numpy": lambda: count_errors_with_numpy(*digit_directories)},
        check=check_error_count,
        target=30,
        rounds=2,
    )
