"""Turns text into the terms that it is found by. The same for every database and every language."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache

from roundel.errors import UsageError

TERM_BYTES = 6
_MOST_WORDS = 16
_LONGEST_SEARCH = 200
_BEGINNINGS = range(3, 11)
_PIECE = 3
# Thai and Lao, Tibetan, Myanmar, Khmer, Japanese, Chinese, and Korean, whose words carry their particles.
_UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\U00020000-\U000323af\uac00-\ud7af"
)
_WORD = re.compile(f"([{_UNSPACED}]+)|([^ {_UNSPACED}]+)")
# Accents, the vowel signs of Hebrew and Arabic, and the choice of an emoji's style: people type them or not.
_OPTIONAL = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670\ufe00-\ufe0f]")


class SearchTooLongError(UsageError):
    """A search is past its limits. The message is safe to show."""


def terms_of_text(text: str) -> set[bytes]:
    """A word is found by itself and by its beginnings. Text with no spaces is found by any part of it."""
    terms: set[str] = set()
    for unspaced, word in set(_WORD.findall(_plain(text))):
        terms.update(_pieces(unspaced) if unspaced else _with_beginnings(word))
    return set(map(_digest, terms))


def terms_of_search(search: str) -> list[bytes]:
    """Those that a text must all have, the longest first. Nothing in a search is an operator."""
    words = _WORD.findall(_plain(search[:_LONGEST_SEARCH]))
    terms = {term for unspaced, word in words for term in (_covering(unspaced) if unspaced else [word])}
    if len(search) > _LONGEST_SEARCH or len(terms) > _MOST_WORDS:
        raise SearchTooLongError(
            f"A search has at most {_MOST_WORDS} words and {_LONGEST_SEARCH} characters. Shorten it."
        )
    return [_digest(term) for term in sorted(terms, key=lambda term: (-len(term.encode()), term))]


def _with_beginnings(word: str) -> Iterable[str]:
    """Order 1001 is not order 10012, so a word with a digit is found only whole."""
    if any(map(str.isdigit, word)):
        return [word]
    return [word, *(word[:length] for length in _BEGINNINGS if length < len(word))]


def _pieces(text: str) -> Iterator[str]:
    return (text[start : start + length] for start in range(len(text)) for length in range(1, _PIECE + 1))


def _covering(text: str) -> list[str]:
    """Pieces that overlap, from the first character to the last."""
    starts = range(0, len(text) - _PIECE, _PIECE - 1)
    return [*(text[start : start + _PIECE] for start in starts), text[-_PIECE:]]


def _plain(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).casefold()
    return text.translate({ord(character): _plain_character(character) for character in set(text)})


@lru_cache(maxsize=8192)
def _plain_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "So":  # such as an emoji, which is a word by itself
        return f" {character} "
    if category == "Cf":  # invisible, such as a soft hyphen
        return ""
    if category[0] not in "LMN":
        return " "
    bare = _OPTIONAL.sub("", unicodedata.normalize("NFD", character))
    return unicodedata.normalize("NFC", bare).replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")


def _digest(term: str) -> bytes:
    """Only digests are stored: as SQLite moves rows between pages, it leaves copies of a few behind."""
    return hashlib.blake2s(term.encode(), digest_size=TERM_BYTES).digest()
