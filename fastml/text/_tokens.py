"""Tokenization of scripts with and without spaces between words."""

import re
import unicodedata
from itertools import compress
from operator import ne

# Scripts written without spaces, or with long compounds between spaces:
# Thai, Lao, Tibetan, Myanmar, Khmer, kana, Han and Hangul.
_UNSEGMENTED_RANGES = (
    "\u0e01-\u0edf\u0f40-\u0fbc\u1000-\u1049\u1050-\u109f\u1780-\u17d3\u3005-\u3007\u3041-\u30fa\u30fc-\u30ff"
    "\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7a3\uf900-\ufaff\U00020000-\U0003ffff"
)
# Python's \w excludes combining marks, so it would split the words of Indic scripts, Arabic and Hebrew.
_COMBINING_MARKS = "".join(
    character for character in map(chr, range(0x300, 0xE00)) if unicodedata.category(character).startswith("M")
)
# Soft hyphens and joiners are invisible inside words, and NFKC would convert the trademark signs to letters.
_IGNORED_PATTERN = re.compile("[\u00ad\u200c\u200d\u2060\ufeff\u2120\u2122]")
# The dot that case folding leaves from the Turkish capital dotted I, Hebrew points and cantillation, Arabic vowel and
# recitation marks, and tatweel.
_OPTIONAL_MARKS = (
    "\u0307\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7\u0610-\u061a\u0640\u064b-\u065f\u0670\u06d6-\u06dc"
    "\u06df-\u06e8\u06ea-\u06ed"
)
# Letters that distinguish words, but are also written as another letter: the Turkish dotless i and the Greek accented
# vowels in upper case, and the Arabic alef without its hamza or madda.
_BASE_LETTERS = dict(
    zip(
        "\u0131\u03ac\u03ad\u03ae\u03af\u03cc\u03cd\u03ce\u0622\u0623\u0625\u0671",
        "i\u03b1\u03b5\u03b7\u03b9\u03bf\u03c5\u03c9\u0627\u0627\u0627\u0627",
        strict=True,
    )
)
_OPTIONAL_MARKS_PATTERN = re.compile(f"[{_OPTIONAL_MARKS}]")
_VARIANT_PATTERN = re.compile(f"[{_OPTIONAL_MARKS}{''.join(_BASE_LETTERS)}]")
# A flag, which is two regional indicators or a black flag with tags, or else one emoji or other symbol. Box-drawing
# characters are not terms. Nor are skin tones, so that an emoji is the same term in each.
_SYMBOL = (
    "[\u00a9\u00ae\u2190-\u24ff\u25a0-\u27ff\u2900-\u2bff\u3030\u303d\U0001f000-\U0001f3fa\U0001f400-\U0001faff]"
    "(?:(?<=[\U0001f1e6-\U0001f1ff])[\U0001f1e6-\U0001f1ff]|[\U000e0020-\U000e007f]*)"
)
# The suffixes distinguish C, C++ and C#.
_LETTER_SUFFIX = r"\+\+|#"
_UNSEGMENTED_LETTERS_PATTERN = re.compile(f"[{_UNSEGMENTED_RANGES}]+")
# A span includes its digits, whitespace and punctuation, which are also informative features.
_UNSEGMENTED_SPAN_PATTERN = re.compile(f"([{_UNSEGMENTED_RANGES}][{_UNSEGMENTED_RANGES}\\W\\d]*)")
_WORD_CHARACTER = f"[\\w{_COMBINING_MARKS}]"
_TERM_PATTERN = re.compile(f"\\w(?:{_WORD_CHARACTER}+|{_LETTER_SUFFIX}|)|{_SYMBOL}")
_ASCII_TERM_PATTERN = re.compile(f"\\w(?:\\w+|{_LETTER_SUFFIX}|)", re.ASCII)
# These two divide the matches of `_TERM_PATTERN`. The second captures those that the first does not match.
_LONG_WORD_PATTERN = re.compile(f"\\w{_WORD_CHARACTER}+")
_SHORT_TERM_PATTERN = re.compile(f"\\w{_WORD_CHARACTER}+|(\\w(?:{_LETTER_SUFFIX}|)|{_SYMBOL})")
_ASCII_LONG_WORD_PATTERN = re.compile(r"\w\w+", re.ASCII)


def tokenize(text: str) -> list[str]:
    """Split a text into the terms that :class:`TextClassifier` counts.

    It can be used as `TfidfVectorizer(analyzer=tokenize)`.

    Parameters
    ----------
    text : str
        The text. It is normalized to NFKC and case-folded, and Arabic and Hebrew vowel marks are removed.

    Returns
    -------
    list of str
        The words, emoji and other symbols. A word with a Turkish dotless i, a Greek accent or an Arabic hamza on alef
        also gives its form without them. Then the character unigrams and bigrams of each span of an unsegmented
        script, such as Chinese or Japanese, including the span's digits, punctuation and emoji.

    Examples
    --------
    >>> from fastml.text import tokenize
    >>> tokenize("New iPhone发布会")
    ['new', 'iphone', '发', '布', '会', '发布', '布会']
    >>> tokenize("Hepatitis B 😷")
    ['hepatitis', 'b', '😷']
    """
    if text.isascii():
        return _ASCII_TERM_PATTERN.findall(text.lower())
    text = _normalize_text(text)
    has_variants = _VARIANT_PATTERN.search(text)
    if has_variants:
        text = _OPTIONAL_MARKS_PATTERN.sub("", text)
    parts = _UNSEGMENTED_SPAN_PATTERN.split(text)
    spans = parts[1::2]
    if spans:
        # A span's single digits and emoji are among its unigrams, so they are matched only outside the spans.
        terms = _find_long_words(text)
        terms += filter(None, _SHORT_TERM_PATTERN.findall(" ".join(parts[::2])))
    else:
        terms = _TERM_PATTERN.findall(text)
    if has_variants:
        terms += _find_base_forms(terms)
    return terms + _extract_character_ngrams(spans)


def tokenize_version_1(text: str) -> list[str]:
    """Split `text` as the models of format 1 do: into words of two or more characters, and the n-grams of spans."""
    if text.isascii():
        return _ASCII_LONG_WORD_PATTERN.findall(text.lower())
    text = _normalize_text(text)
    return _find_long_words(text) + _extract_character_ngrams(_UNSEGMENTED_SPAN_PATTERN.findall(text))


# A vocabulary is valid only for the tokenizer that produced it, so a model stores the version of its tokenizer.
TOKENIZER_VERSION = 2
TOKENIZERS = {1: tokenize_version_1, TOKENIZER_VERSION: tokenize}


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFKC", _IGNORED_PATTERN.sub("", text)).casefold()


def _find_long_words(text: str) -> list[str]:
    """Return the words of two or more characters in the segmented scripts of `text`."""
    return _LONG_WORD_PATTERN.findall(_UNSEGMENTED_LETTERS_PATTERN.sub(" ", text))


def _find_base_forms(terms: list[str]) -> list[str]:
    """Return those of `terms` that contain a key of `_BASE_LETTERS`, with each key replaced by its value."""
    joined_terms = " ".join(terms)
    for letter, base_letter in _BASE_LETTERS.items():
        joined_terms = joined_terms.replace(letter, base_letter)
    base_forms = joined_terms.split()
    return list(compress(base_forms, map(ne, base_forms, terms, strict=True)))


def _extract_character_ngrams(spans: list[str]) -> list[str]:
    """Return the character unigrams and bigrams of each of `spans`, with runs of whitespace collapsed."""
    ngrams: list[str] = []
    for span in spans:
        span = " ".join(span.split())
        ngrams += span
        ngrams += map(str.__add__, span, span[1:], strict=False)
    return ngrams
