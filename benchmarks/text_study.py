"""Prints the tables and draws the plot of docs/text-study.md.

python -m benchmarks.text_study curves.png

The first table, and the curves over alpha, n_neighbors and n_candidates, repeat the paper's study on its features. The
other tables have F1 scores on the full vocabulary, on two-class tasks, on sentence embeddings and from raw strings.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.decomposition import TruncatedSVD
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from benchmarks import data
from benchmarks.test_text import compute_f1_scores
from fastml import text
from fastml.text import CCNDLRCClassifier, CNDLRCClassifier, CRCClassifier, GuidedLRCClassifier, SRCClassifier
from tests.real_data import load_texts

# The paper's (max_features, n_candidates) for each dataset.
PAPER_SETTINGS = {
    "fudan": (5000, 10),
    "20newsgroups": (5000, 10),
    "searchsnippets": (3000, None),
    "biomedical": (3000, 2),
}
# The lasso over all training rows is slow, so every method is evaluate_model on a sample of the test texts.
N_QUERIES = 2000
ATOMS_PER_CLASS = 30
N_CALIBRATION_BINS = 10


class ReducedSRC(BaseEstimator):
    """SRC over a few atoms for each class: its top singular vectors, or a sample of its rows."""

    def __init__(self, atom_type):
        self.atom_type = atom_type

    def fit(self, X, y):
        classes = np.unique(y)
        rng = np.random.default_rng(0)
        dictionaries = []
        for rows in (X[y == label] for label in classes):
            n_atoms = min(ATOMS_PER_CLASS, rows.shape[0])
            if self.atom_type == "singular":
                dictionaries.append(TruncatedSVD(n_atoms, random_state=0).fit(rows).components_)
            else:
                dictionaries.append(rows[rng.choice(rows.shape[0], n_atoms, replace=False)].toarray())
        atom_labels = np.repeat(classes, [len(dictionary) for dictionary in dictionaries])
        self.src_ = SRCClassifier().fit(np.vstack(dictionaries), atom_labels)
        return self

    def predict(self, X):
        return self.src_.predict(X)


def load_paper_features(dataset):
    """Return (X, y, Q, y_test) of `dataset` with the paper's features and at most `N_QUERIES` test texts."""
    X, y, Q, y_test = data.load_tf_idf(dataset, max_features=PAPER_SETTINGS[dataset][0], sublinear_tf=False)
    sample = np.random.default_rng(0).permutation(len(y_test))[:N_QUERIES]
    return X, y, Q[sample], y_test[sample]


def evaluate_model(model, X, y, Q, y_test):
    """Fit `model`, and return its micro-F1 and macro-F1 on `Q`."""
    return compute_f1_scores(y_test, model.fit(X, y).predict(Q))


def print_table(row_header, columns, rows):
    print(f"\n| {row_header} | {' | '.join(columns)} |\n|" + " --- |" * (1 + len(columns)))
    for row_label, cells in rows:
        print(f"| {row_label} | {' | '.join(cells)} |", flush=True)


def print_method_table():
    """Print the F1 scores of every method in the paper's setting."""
    methods = {
        "CND-LRC": lambda n_candidates: CNDLRCClassifier(n_candidates=n_candidates),
        "CCND-LRC": lambda n_candidates: CCNDLRCClassifier(n_candidates=n_candidates),
        "CRC": lambda _: CRCClassifier(),
        "SRC": lambda _: SRCClassifier(),
        "KNN-SRC, 100 rows": lambda _: SRCClassifier(n_neighbors=100),
        "Proxy for PCA-SVM": lambda _: make_pipeline(TruncatedSVD(300, random_state=0), LinearSVC()),
        "Proxy for MSRC": lambda _: ReducedSRC("singular"),
        "Proxy for E-SRC": lambda _: ReducedSRC("sample"),
        "LinearSVC": lambda _: LinearSVC(),
        "Guided": lambda _: GuidedLRCClassifier(),
    }

    def evaluate_method(make_model):
        results = (
            evaluate_model(make_model(n_candidates), *load_paper_features(dataset))
            for dataset, (_, n_candidates) in PAPER_SETTINGS.items()
        )
        return ["{:.1f} / {:.1f}".format(*result) for result in results]

    print_table(
        "Method",
        list(PAPER_SETTINGS),
        ((method, evaluate_method(make_model)) for method, make_model in methods.items()),
    )


def plot_parameter_curves(output_path):
    """Save plots of F1 against alpha, n_neighbors and n_candidates to `output_path`."""
    sweeps = {"alpha": [0.01, 0.05, 0.2, 0.5, 1, 2, 5], "n_neighbors": [1, 2, 5, 10, 15, 20, 30]}
    panels = [("fudan", parameter, values) for parameter, values in sweeps.items()]
    for dataset in PAPER_SETTINGS:
        # searchsnippets has 8 classes, and the others have 20.
        values = [1, 2, 4, 6, 8] if dataset == "searchsnippets" else [1, 2, 4, 6, 8, 10, 15, 20]
        panels.append((dataset, "n_candidates", values))
    figure, axes_grid = plt.subplots(2, 3, figsize=(12, 6), layout="constrained")
    for axes, (dataset, parameter, values) in zip(axes_grid.flat, panels, strict=True):
        for estimator_class, label, color in [
            (CNDLRCClassifier, "CND-LRC", "C0"),
            (CCNDLRCClassifier, "CCND-LRC", "C1"),
        ]:
            models = (estimator_class(**{parameter: value}) for value in values)
            micro, macro = np.transpose([evaluate_model(model, *load_paper_features(dataset)) for model in models])
            axes.plot(values, micro, f"{color}.-", label=f"{label}, Micro-F1")
            axes.plot(values, macro, f"{color}.--", label=f"{label}, Macro-F1")
            print(dataset, parameter, label, dict(zip(values, micro.round(1).tolist(), strict=True)))
        axes.set(title=dataset, xlabel=parameter, xscale="log" if parameter == "alpha" else "linear")
    axes_grid[0, 0].legend()
    figure.savefig(output_path, dpi=80)


def print_full_vocabulary_table():
    """Print the F1 scores on the full vocabulary, on two-class tasks and on sentence embeddings."""
    models = {
        "CND-LRC": CNDLRCClassifier(),
        "Guided": GuidedLRCClassifier(),
        "LinearSVC": LinearSVC(),
        "LinearSVC, balanced": LinearSVC(class_weight="balanced"),
    }
    rows = {
        dataset: [evaluate_model(model, *data.load_tf_idf(dataset)) for model in models.values()]
        for dataset in data.TEXT_DATASETS
    }
    rows["Mean"] = np.mean(list(rows.values()), axis=0)
    binary_scores = [[evaluate_model(model, *task) for model in models.values()] for task in generate_binary_tasks()]
    rows["Two classes"] = np.mean(binary_scores, axis=0)
    for dataset in ("biomedical", "searchsnippets"):
        rows[f"{dataset}, embeddings"] = [
            evaluate_model(model, *data.embed_texts(dataset)) for model in models.values()
        ]
    print_table("Dataset", list(models), format_f1_rows(rows))


def generate_binary_tasks():
    """Yield (X, y, Q, y_test) for five random pairs of classes per dataset, among those with over 50 documents."""
    rng = np.random.default_rng(0)
    for X, y, Q, y_test in map(data.load_tf_idf, data.TEXT_DATASETS):
        classes, class_counts = np.unique(y, return_counts=True)
        for pair in (rng.choice(classes[class_counts > 50], 2, replace=False) for _ in range(5)):
            training_mask = np.isin(y, pair)
            test_mask = np.isin(y_test, pair)
            yield X[training_mask], y[training_mask], Q[test_mask], y_test[test_mask]


def print_text_classifier_table():
    """Print the F1 scores and the expected calibration error of TextClassifier, which starts from raw strings."""
    rows = {}
    calibration_errors = {}
    for dataset in data.TEXT_DATASETS:
        training_texts, y, test_texts, y_test = load_texts(dataset)
        model = text.TextClassifier().fit(training_texts, y)
        probabilities = model.predict_proba(test_texts)
        predictions = model.classes_[probabilities.argmax(axis=1)]
        confidence = probabilities.max(axis=1)
        bins = (confidence * N_CALIBRATION_BINS).astype(int).clip(max=N_CALIBRATION_BINS - 1)
        bin_errors = np.bincount(bins, confidence - (predictions == y_test))
        X = model.vectorizer_.transform(training_texts)
        Q = model.vectorizer_.transform(test_texts)
        rows[dataset] = [compute_f1_scores(y_test, predictions), evaluate_model(LinearSVC(), X, y, Q, y_test)]
        calibration_errors[dataset] = np.abs(bin_errors).sum() / len(test_texts)
    rows["Mean"] = np.mean(list(rows.values()), axis=0)
    calibration_errors["Mean"] = np.mean(list(calibration_errors.values()))
    lines = ((dataset, [*cells, f"{calibration_errors[dataset]:.3f}"]) for dataset, cells in format_f1_rows(rows))
    print_table("Dataset", ["TextClassifier", "LinearSVC", "Calibration error"], lines)


def format_f1_rows(rows):
    return ((dataset, [f"{micro:.1f} / {macro:.1f}" for micro, macro in scores]) for dataset, scores in rows.items())


if __name__ == "__main__":
    print_method_table()
    plot_parameter_curves(sys.argv[1])
    print_full_vocabulary_table()
    print_text_classifier_table()
