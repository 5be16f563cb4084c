"""Loaders of real datasets. Each skips the calling test if its dataset is not installed."""

import csv
from pathlib import Path

import pandas as pd
import pytest

from fastml.datasets import load_idx

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared/data"
FASHION_MNIST_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")


def get_shared_path(name):
    """Return the path of the file `name` in `SHARED_DATA_DIRECTORY`."""
    path = SHARED_DATA_DIRECTORY / name
    if not path.exists():
        pytest.skip(f"requires ../shared/data/{name}")
    return path


def load_texts(name):
    """Return (training texts, training labels, test texts, test labels) of the text dataset `name`."""
    path = get_shared_path(f"text/{name}.tsv.gz")
    table = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False, dtype=str)
    train = table[table.split == "train"]
    test = table[table.split == "test"]
    return train.text.tolist(), train.label.to_numpy(str), test.text.tolist(), test.label.to_numpy(str)


def load_fashion_mnist(split):
    """Return the flattened images and the labels of `split`, which is "train" or "t10k"."""
    if not FASHION_MNIST_DIRECTORY.is_dir():
        pytest.skip("requires Debian's dataset-fashion-mnist package")
    images = load_idx(FASHION_MNIST_DIRECTORY / f"{split}-images-idx3-ubyte.gz")
    labels = load_idx(FASHION_MNIST_DIRECTORY / f"{split}-labels-idx1-ubyte.gz")
    return images.reshape(len(images), -1), labels
