"""The result of `TextClassifier.explain`."""

from typing import Any, NamedTuple

_MAX_DISPLAYED_TERMS = 5
_MAX_DISPLAYED_DOCUMENTS = 3
_MAX_EXCERPT_LENGTH = 70
# An excerpt is taken from this many leading characters, so that printing does not process a long text.
_MAX_SCANNED_LENGTH = 400
_ELLIPSIS = "..."


# Pickled explanations contain the module path and the fields of `Document` and `Term`, so neither may change.
class Document(NamedTuple):
    """A training text in the dictionary of the explained class.

    Attributes
    ----------
    row : int
        Its index among the training texts.
    weight : float
        Its contribution to the score.
    similarity : float
        Its cosine similarity to the explained text, after term weighting.
    text : str or None
        The training text, or None unless the model was fitted with `store_texts=True`.
    """

    row: int
    weight: float
    similarity: float
    text: str | None


class Term(NamedTuple):
    """A term of the explained text.

    Attributes
    ----------
    term : str
        The term, as :func:`tokenize` returns it.
    weight : float
        Its contribution to the score.
    """

    term: str
    weight: float


class Explanation(NamedTuple):
    """The result of :meth:`TextClassifier.explain`. Print it for a summary.

    Attributes
    ----------
    label : object
        The explained class.
    probability : float
        The probability of that class.
    score : float
        The score of that class, before calibration.
    terms : list of (term, weight)
        The text's terms that are in the vocabulary, by decreasing weight. Their weights sum to `score`.
    documents : list of (row, weight, similarity, text)
        The training texts of the class that reconstruct the text, by decreasing weight. Their weights sum to the
        dictionary's part of `score`. The remainder is the linear part. `row` is an index into the training texts, and
        `text` is None unless the model was fitted with `store_texts=True`.
    """

    label: Any
    probability: float
    score: float
    terms: list[Term]
    documents: list[Document]

    def __str__(self) -> str:
        header = f"{self.label} ({self.probability:.0%})"
        if not self.terms:
            return f"{header}\n  No term of the text tells the classes apart."
        terms = ", ".join(f"{term} {weight:+.2f}" for term, weight in self.terms[:_MAX_DISPLAYED_TERMS])
        lines = [header, f"  Terms: {terms}"]
        for document in self.documents[:_MAX_DISPLAYED_DOCUMENTS]:
            line = f"  {document.weight:+.2f} row {document.row}"
            lines.append(line if document.text is None else f"{line}: {_make_excerpt(document.text)}")
        return "\n".join(lines)


def _make_excerpt(text: str) -> str:
    """Return the start of `text` on one line of at most `_MAX_EXCERPT_LENGTH` characters."""
    excerpt = " ".join(text[:_MAX_SCANNED_LENGTH].split())
    if len(excerpt) <= _MAX_EXCERPT_LENGTH:
        return excerpt
    return excerpt[: _MAX_EXCERPT_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
