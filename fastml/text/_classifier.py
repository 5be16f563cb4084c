"""The classifier for raw strings: TF-IDF, the guided classifier, calibration and explanations."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from fastml._core.estimator import Estimator
from fastml._core.parameters import check_bool
from fastml._core.serialization import check_offsets, check_saved_array
from fastml._core.targets import check_labels
from fastml._core.typing import ArrayLike, Float64Array, Matrix
from fastml.text._base import ScoringMixin
from fastml.text._calibration import compute_probabilities, find_repeats, fit_inverse_temperatures
from fastml.text._explanation import Document, Explanation, Term
from fastml.text._guided import GuidedLRCClassifier
from fastml.text._strings import PackedStrings, check_texts, pack_strings, unpack_strings
from fastml.text._tokens import TOKENIZER_VERSION, TOKENIZERS
from fastml.text._vocabulary import count_terms


class TextClassifier(ScoringMixin, Estimator):
    """Classify texts in any script, with calibrated probabilities and explanations.

    It applies scikit-learn's `TfidfVectorizer`, with :func:`tokenize` and sublinear term frequencies, and then a
    :class:`GuidedLRCClassifier`.

    Parameters
    ----------
    n_neighbors : int, default=10
        The number of texts in each class's dictionary, at most 1,000.
    alpha : float, default=1.0
        The ridge penalty: the weight of the squared L2 norm of a dictionary's code.
    n_candidates : int, default=4
        The number of classes whose dictionaries are used for a text: those with the highest linear scores.
        None uses all classes.
    store_texts : bool, default=False
        Whether to keep the training texts in the model, and in any saved copy of it, so that :meth:`explain` shows
        them. Otherwise it gives their row indices. Either way, the model holds the terms of each text, unordered.
    n_jobs : int, default=None
        The number of threads. None uses every allowed core.
    verbose : bool, default=False
        Whether to show a progress bar during prediction.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    vectorizer_ : TfidfVectorizer
        The fitted vectorizer.
    classifier_ : GuidedLRCClassifier
        The classifier fitted to the vectorized texts.

    Examples
    --------
    >>> from fastml.text import TextClassifier
    >>> texts = ["The striker scored a late goal", "Shares fell as the bank cut rates", "央行宣布降息"]
    >>> model = TextClassifier().fit(texts, ["sport", "money", "money"])
    >>> model.predict(["What a goal!", "降息了"]).tolist()
    ['sport', 'money']
    """

    _transient_attributes = ("vectorizer_",)

    def __init__(
        self,
        n_neighbors: int = 10,
        *,
        alpha: float = 1.0,
        n_candidates: int | None = 4,
        store_texts: bool = False,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.alpha = alpha
        self.n_candidates = n_candidates
        self.store_texts = store_texts
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the vocabulary and the classifier, and calibrate the probabilities on held-out texts.

        Parameters
        ----------
        X : iterable of str, or a table with one column of str
            The training texts.
        y : array-like of shape (n_samples,)
            The class label of each text.

        Returns
        -------
        self
            The fitted classifier.
        """
        check_bool("store_texts", self.store_texts)
        texts = check_texts(X)
        classifier = GuidedLRCClassifier()
        classifier.set_params(**{name: getattr(self, name) for name in classifier.get_params()})
        classifier._check_parameters()
        classes, class_indices = check_labels(self, y, len(texts))
        terms, counts = count_terms(texts, self._make_executor())
        if not terms:
            raise ValueError(f"X must contain a term, such as a word or an emoji; got {len(texts)} texts with none.")
        transformer = TfidfTransformer(sublinear_tf=True).fit(counts)
        rows = transformer.transform(counts, copy=False)
        with self._rollback_on_error():
            inverse_temperatures = fit_inverse_temperatures(classifier, rows, class_indices)
            self._inverse_temperature, self._repeat_inverse_temperature = inverse_temperatures
            self.classes_ = classes
            self.classifier_ = classifier.fit(rows, classes[class_indices])
            self._tokenizer_version = TOKENIZER_VERSION
            self._terms = pack_strings(terms)
            self._idf = transformer.idf_
            self.vectorizer_ = self._make_vectorizer(terms)
            self._texts = pack_strings(texts) if self.store_texts else None
        return self

    def predict_proba(self, X: ArrayLike) -> NDArray[np.float64]:
        """Estimate the probability of each class.

        A text with no term in the vocabulary gets the class frequencies of the training texts.

        Parameters
        ----------
        X : iterable of str, or a table with one column of str
            The texts to classify.

        Returns
        -------
        ndarray of shape (n_queries, n_classes)
            The probabilities, with columns in the order of `classes_`.
        """
        queries = self._vectorize_texts(X)
        return self._compute_probabilities(queries, self._configure_classifier()._compute_class_scores(queries))

    def explain(self, text: str, label: Any = None) -> Explanation:
        """Decompose the score of one text into the contributions of its terms and of training texts.

        Parameters
        ----------
        text : str
            The text to explain.
        label : object, default=None
            The class whose score is explained. None selects the predicted class.

        Returns
        -------
        Explanation
            The class, its probability and score, and the weighted terms and training rows. The rows have their
            texts only if the model was fitted with `store_texts=True`.
        """
        if not isinstance(text, str):
            raise TypeError(f"text must be one string; got {text!r:.40}, of type {type(text).__name__}.")
        query = self._vectorize_texts([text])
        classifier = self._configure_classifier()
        scores = classifier._compute_class_scores(query)
        classes = self.classes_.tolist()
        if label is not None and label not in classes:
            raise ValueError(f"label must be None or one of classes_; got {label!r}.")
        class_index = int(scores.argmax()) if label is None else classes.index(label)

        contributions = classifier._compute_contributions(query, class_index)
        terms = map(
            Term, unpack_strings(self._terms, contributions.columns), contributions.term_weights.tolist(), strict=True
        )
        texts = (
            [None] * len(contributions.rows) if self._texts is None else unpack_strings(self._texts, contributions.rows)
        )
        documents = map(
            Document,
            contributions.rows.tolist(),
            contributions.row_weights.tolist(),
            contributions.similarities.tolist(),
            texts,
            strict=True,
        )
        return Explanation(
            label=classes[class_index],
            probability=float(self._compute_probabilities(query, scores)[0, class_index]),
            score=float(scores[0, class_index]),
            terms=sorted(terms, key=lambda term: -term.weight),
            documents=sorted(documents, key=lambda document: -document.weight),
        )

    def _make_vectorizer(self, terms: list[str]) -> TfidfVectorizer:
        """Return a fitted vectorizer with the vocabulary `terms` and the weights `_idf`."""
        vectorizer = TfidfVectorizer(analyzer=TOKENIZERS[self._tokenizer_version], sublinear_tf=True, vocabulary=terms)
        vectorizer.idf_ = self._idf
        return vectorizer

    def _vectorize_texts(self, X: ArrayLike) -> Matrix:
        """Validate the texts `X`, and return their TF-IDF rows."""
        check_is_fitted(self, "classifier_")
        return self.vectorizer_.transform(check_texts(X))

    def _configure_classifier(self) -> GuidedLRCClassifier:
        """Return `classifier_` with the current `n_jobs` and `verbose`.

        The other parameters take effect at the next `fit`, because the calibration depends on them.
        """
        self.classifier_.n_jobs = self.n_jobs
        self.classifier_.verbose = self.verbose
        return self.classifier_

    def _compute_class_scores(self, X: ArrayLike) -> Float64Array:
        queries = self._vectorize_texts(X)
        return self._configure_classifier()._compute_class_scores(queries)

    def _compute_probabilities(self, queries: Matrix, scores: Float64Array) -> Float64Array:
        inverse_temperatures = np.full(len(scores), self._inverse_temperature)
        if self._repeat_inverse_temperature != self._inverse_temperature:
            inverse_temperatures[find_repeats(self.classifier_, queries, scores)] = self._repeat_inverse_temperature
        return compute_probabilities(scores, inverse_temperatures, self.classifier_._corpus.class_counts)

    def _validate_state(self) -> None:
        classifier = self.classifier_
        check_saved_array("classes_", self.classes_, classifier.classes_.shape)
        check_saved_array("_idf", self._idf, (classifier.n_features_in_,), np.float64)
        _check_saved_strings("_terms", self._terms, len(self._idf))
        if self._texts is not None:
            _check_saved_strings("_texts", self._texts, len(classifier._labels))

    def _rebuild_transient_state(self) -> None:
        self.vectorizer_ = self._make_vectorizer(unpack_strings(self._terms, np.arange(len(self._idf))))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.two_d_array = False
        return tags


def _check_saved_strings(name: str, packed: PackedStrings, n_strings: int) -> None:
    """Raise ValueError unless the loaded attribute `name` holds `n_strings` packed strings."""
    utf8_bytes, offsets = packed
    check_saved_array(name, utf8_bytes, (None,), np.uint8)
    check_offsets(name, offsets, n_strings, len(utf8_bytes))
