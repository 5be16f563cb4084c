"""Compares fastml with scikit-learn, on scikit-learn's bundled handwritten digits and on its source code."""

import time
from pathlib import Path

import numpy as np
import sklearn.cluster
import sklearn.neighbors
import sklearn.svm
import sklearn.tree
from scipy.ndimage import rotate, shift
from sklearn.datasets import load_digits
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import train_test_split

import fastml.cluster
import fastml.neighbors
import fastml.text
import fastml.tree

LINES_PER_PASSAGE = 20


def augment_images(images, labels):
    """Return 27 rotated and shifted copies of each image, and their labels, to make the jobs long enough to time."""
    rotations = [rotate(images, angle, axes=(1, 2), reshape=False, order=1) for angle in (-8, 0, 8)]
    offsets = (-0.4, 0, 0.4)
    copies = [shift(rotated, (0, dy, dx), order=1) for rotated in rotations for dy in offsets for dx in offsets]
    return np.concatenate(copies).reshape(-1, 64).astype(np.float32), np.tile(labels, len(copies))


def load_source_passages():
    """Return a train/test split of scikit-learn's source code as TF-IDF passages, labeled with their subpackages."""
    passages = []
    packages = []
    for path in sorted(Path(sklearn.__file__).parent.glob("[a-z]*/*.py")):
        lines = path.read_text("utf-8").splitlines()
        for start in range(0, len(lines), LINES_PER_PASSAGE):
            passages.append("\n".join(lines[start : start + LINES_PER_PASSAGE]))
            packages.append(path.parent.name)
    return train_test_split(TfidfVectorizer(sublinear_tf=True).fit_transform(passages), packages, random_state=0)


def compare_libraries(job, run_job, fastml_argument, sklearn_argument):
    """Time `run_job` with each library's module or model, and print the description that it returns."""
    seconds = []
    cells = []
    for argument in (fastml_argument, sklearn_argument):
        start = time.perf_counter()
        description = run_job(argument)
        seconds.append(time.perf_counter() - start)
        cells.append(f"{description} in {seconds[-1]:.3f} s")
    print(f"{job:26}{cells[0]:32}{cells[1]:32}{seconds[1] / seconds[0]:.1f}x")


digits = load_digits()
train_indices, test_indices = train_test_split(np.arange(len(digits.target)), random_state=0)
X, y = augment_images(digits.images[train_indices], digits.target[train_indices])
X_test, y_test = augment_images(digits.images[test_indices], digits.target[test_indices])
X_text, X_text_test, y_text, y_text_test = load_source_passages()


def score_model(model):
    return f"accuracy {model.score(X_test, y_test):.4f}"


def run_knn(module):
    return score_model(module.KNeighborsClassifier().fit(X, y))


def run_kmeans(module):
    return f"inertia {module.KMeans(100, random_state=0).fit(X).inertia_:.4g}"


def run_decision_tree(module):
    return score_model(module.DecisionTreeClassifier(random_state=0).fit(X, y))


def run_mst_clustering(module):
    is_fastml = module is fastml.cluster
    model = module.MSTClustering(10) if is_fastml else module.AgglomerativeClustering(10, linkage="single")
    return f"Rand index {adjusted_rand_score(y_test, model.fit_predict(X_test)):.2f}"


def run_text_classifier(model):
    return f"accuracy {model.fit(X_text, y_text).score(X_text_test, y_text_test):.4f}"


print(f"{len(X):,} training images and {len(X_test):,} test images; {len(y_text):,} training passages of code\n")
print(f"{'':26}{'fastml':32}{'scikit-learn':32}speedup")
compare_libraries("Nearest neighbors", run_knn, fastml.neighbors, sklearn.neighbors)
approximate_model = fastml.neighbors.KNeighborsClassifier(algorithm=fastml.neighbors.ClusterIndex(recall=0.95))
exact_model = sklearn.neighbors.KNeighborsClassifier()
compare_libraries("  fitted, at 95% recall", score_model, approximate_model.fit(X, y), exact_model.fit(X, y))
compare_libraries("k-means, k = 100", run_kmeans, fastml.cluster, sklearn.cluster)
compare_libraries("Decision tree", run_decision_tree, fastml.tree, sklearn.tree)
compare_libraries("Spanning-tree clusters", run_mst_clustering, fastml.cluster, sklearn.cluster)
compare_libraries(
    "Texts, against LinearSVC", run_text_classifier, fastml.text.GuidedLRCClassifier(), sklearn.svm.LinearSVC()
)
