"""The datasets of the benchmarks."""

import math
import time
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import skimage.data
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import StandardScaler, normalize

from fastml._core.arithmetic import ceil_div
from fastml.neural import NeuralCodes
from tests.real_data import get_shared_path, load_fashion_mnist, load_texts

TEXT_DATASETS = ["20newsgroups", "fudan", "reuters_r52", "biomedical", "searchsnippets", "thucnews_titles"]
_CHARACTER_NGRAM_RANGES = {"fudan": (2, 2), "thucnews_titles": (1, 2)}
_EMBEDDING_MODEL = "Xenova/all-MiniLM-L6-v2"
_EMBEDDING_SIZE = 384
_EMBEDDING_BATCH_SIZE = 64

# Caches the data that takes minutes to compute. Delete the directory after changing the networks.
_disk_cache = joblib.Memory(Path(__file__).parents[1] / "build/benchmark-data", verbose=0)


def load_images(name, dtype=None):
    """Return the flattened (training images, test images) of the dataset `name`.

    `dtype` is a numpy dtype, None for the stored one, or "standardized" for float32 with zero mean and unit variance.
    """
    if name == "Fashion-MNIST":
        X = load_fashion_mnist("train")[0]
        Q = load_fashion_mnist("t10k")[0]
    else:
        arrays = np.load(get_shared_path(f"images/{name.lower()}.npz"))
        X = arrays["X_train"]
        Q = arrays["X_test"]
    if dtype == "standardized":
        scaler = StandardScaler().fit(X)
        return scaler.transform(X).astype(np.float32), scaler.transform(Q).astype(np.float32)
    return X.astype(dtype or X.dtype), Q.astype(dtype or X.dtype)


def load_labels(name):
    """Return the (training labels, test labels) of the image dataset `name`."""
    if name == "Fashion-MNIST":
        return load_fashion_mnist("train")[1], load_fashion_mnist("t10k")[1]
    arrays = np.load(get_shared_path(f"images/{name.lower()}.npz"))
    return arrays["y_train"], arrays["y_test"]


def reshape_to_images(rows):
    """Return each of the flattened `rows` as a square image."""
    side_length = math.isqrt(rows.shape[1])
    return rows.reshape(-1, side_length, side_length)


def compute_neural_codes():
    """Return the default network's codes for the training and test images of Fashion-MNIST."""
    X, Q = map(reshape_to_images, load_images("Fashion-MNIST"))
    network = train_network("Fashion-MNIST")[0]
    return network.transform(X), network.transform(Q)


@_disk_cache.cache
def train_network(name):
    """Return a default NeuralCodes that is fitted on the image dataset `name`, and the training time in seconds."""
    start = time.perf_counter()
    X = reshape_to_images(load_images(name)[0])
    network = NeuralCodes(random_state=0).fit(X, load_labels(name)[0])
    return network, time.perf_counter() - start


@_disk_cache.cache
def embed_texts(name):
    """Return (X, y, Q, y_test) of the text dataset `name`, as normalized all-MiniLM-L6-v2 embeddings."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    training_texts, y, test_texts, y_test = load_texts(name)
    tokenizer = Tokenizer.from_file(hf_hub_download(_EMBEDDING_MODEL, "tokenizer.json")).compile()
    session = onnxruntime.InferenceSession(hf_hub_download(_EMBEDDING_MODEL, "onnx/model.onnx"))
    encodings = map(tokenizer.encode, training_texts + test_texts)
    token_ids = [list(encoding.ids)[: sum(encoding.attention_mask)] for encoding in encodings]
    lengths = np.array([len(ids) for ids in token_ids])
    embeddings = np.empty((len(token_ids), _EMBEDDING_SIZE), np.float32)
    # Texts of equal length form batches that need no padding.
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for batch in np.array_split(rows, ceil_div(len(rows), _EMBEDDING_BATCH_SIZE)):
            ids = np.array([token_ids[row] for row in batch])
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            embeddings[batch] = normalize(session.run(None, inputs)[0].mean(axis=1))
    return embeddings[: len(y)], y, embeddings[len(y) :], y_test


def load_sentence_embeddings():
    """Return (X, Q), the embeddings of the distinct texts of both English short-text datasets, with 3,000 queries."""
    names = "biomedical", "searchsnippets"
    embeddings = np.concatenate([split for name in names for split in embed_texts(name)[::2]])
    is_duplicate = pd.Series([text for name in names for split in load_texts(name)[::2] for text in split]).duplicated()
    Q, X = np.split(np.random.default_rng(0).permutation(embeddings[~is_duplicate]), [3000])
    return X, Q


@_disk_cache.cache
def load_tf_idf(name, **vectorizer_params):
    """Return (X, y, Q, y_test) of the text dataset `name`, as TF-IDF.

    Unless `vectorizer_params` override them, counts are sublinear and the vocabulary is complete. The terms are words
    for English, character bigrams for fudan, and characters and bigrams for thucnews_titles.
    """
    training_texts, y, test_texts, y_test = load_texts(name)
    params = {"sublinear_tf": True}
    if name in _CHARACTER_NGRAM_RANGES:
        params |= {"analyzer": "char", "ngram_range": _CHARACTER_NGRAM_RANGES[name]}
    vectorizer = TfidfVectorizer(**params | vectorizer_params)
    return vectorizer.fit_transform(training_texts), y, vectorizer.transform(test_texts), y_test


def make_clustered_rows(n_rows=1_000_000, n_queries=5000):
    """Return (X, Q) with 128 features and 1,000 clusters.

    Each cluster has about the variance of the cluster centers, mostly within a separate 16-dimensional subspace.
    """
    rng = np.random.default_rng(0)
    rows = 0.3 * rng.standard_normal((n_rows + n_queries, 128), np.float32)
    for members in np.array_split(rng.permutation(len(rows)), 1000):
        basis = rng.standard_normal((16, 128), np.float32) / 4
        coordinates = rng.standard_normal((len(members), 16), np.float32)
        center = rng.standard_normal(128)
        rows[members] += coordinates @ basis + center
    return rows[:n_rows], rows[n_rows:]


def load_protein_homology():
    """Return the features of the protein homology table, whose scales differ by orders of magnitude."""
    return np.ascontiguousarray(pd.read_csv(get_shared_path("tables/protein_homology.csv.gz")).iloc[:, :-1], np.float64)


def load_pixels():
    """Return about one million RGB pixels from three of scikit-image's photographs."""
    photographs = *skimage.data.stereo_motorcycle()[:2], skimage.data.astronaut()
    return np.concatenate([image.reshape(-1, 3) for image in photographs])


def make_gaussian(n_rows, n_features, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, n_features), dtype)
