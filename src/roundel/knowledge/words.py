"""Turns text into the terms that word search compares. A term is a number, so an index holds no text."""

import threading
import unicodedata
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import regex
import Stemmer  # type: ignore[import-not-found]
from msgspec import json

from roundel.errors import UsageError

MAX_QUERY_TERMS = 64
_UNSPACED = r"\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = r"[\p{L}\p{M}\p{N}]"
_WORD = regex.compile(rf"[{_LETTER}--[{_UNSPACED}]]+", regex.V1)
_JOINED = regex.compile(rf"{_WORD.pattern}(?:[-\u2010-\u2013_./]{_WORD.pattern})*", regex.V1)
_UNSPACED_RUN = regex.compile(rf"[{_LETTER}&&[{_UNSPACED}]]+", regex.V1)
_OPTIONAL_MARKS = regex.compile(r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}])\p{Mn}+|[\u00ad\u0640]")
_PLAIN_LETTERS = str.maketrans("\u0131łđø", "ildo")  # Unicode does not take these apart. The first has no dot.
_DIGIT = regex.compile(r"\d")
_ORDINAL = regex.compile(r"\d+(st|nd|rd|th|s)")
_SHORTEST_CODE = 4
_SHORTEST_NUMBER_THAT_IS_A_CODE = 5
_COMMON = frozenset(
    regex.findall(
        r"\w+",
        "a about an and any are as at be been but by can could did do does for from had has have how i if in into is "
        "it its me my of on or our s should so t that the their them there these they this to us was we were what "
        "when where which who why will with would you your",
    )
)
_stemmers = threading.local()  # a stemmer is not safe to share


class Query(NamedTuple):
    """A query's distinct terms in order, and those of them that are codes, such as XK-4471."""

    terms: list[int]
    codes: list[int]


def passage_terms(text: str, tags: Iterable[int]) -> bytes:
    """The terms of a passage as they are stored, with the tags of its document. Only tags are negative."""
    folded = _folded(text)
    words = _stems(_WORD.findall(folded))
    words += [code for code, parts in _codes(folded) if parts > 1]
    for stretch in _UNSPACED_RUN.findall(folded):
        words += [*stretch, *_pairs(stretch)]
    return np.array([*map(_term, words), *tags], "<i4").tobytes()


def parse_query(text: str) -> Query:
    """A query's terms. No character in it is syntax."""
    folded = _folded(text)
    words = _WORD.findall(folded)
    joined = [code for code, _ in _codes(folded)]
    pairs = [pair for stretch in _UNSPACED_RUN.findall(folded) for pair in _pairs(stretch) or [stretch]]
    uncommon = [word for word in words if word not in _COMMON]
    if uncommon or pairs:  # common words count only in a query that has nothing else
        words = uncommon
    stems = _stems(words)
    terms = list(dict.fromkeys(map(_term, [*joined, *stems, *pairs])))[:MAX_QUERY_TERMS]
    codes = {_term(code) for code in joined}.intersection(terms)
    return Query(sorted(terms), sorted(codes))


def tags_of(metadata: Mapping[str, Any]) -> dict[str, list[int]]:
    """For each key, a term for its value, or for each value in its list."""
    return {key: [-1 - _term(tag) for tag in _tags(key, given)] for key, given in metadata.items()}


def passes(metadata: Mapping[str, Any], where: Mapping[str, Any]) -> bool:
    """Whether, for each key of the filter, the metadata has one of its values."""
    return all(key in metadata and _tags(key, metadata[key]) & _tags(key, wanted) for key, wanted in where.items())


def _tags(key: str, given: object) -> set[str]:
    values = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not isinstance(key, str) or not all(isinstance(value, str | int | float | None) for value in values):
        raise UsageError(f"Metadata has text keys, and text, numbers, booleans or lists of those. {key!r} does not.")
    return {json.encode([key, _whole(value)]).decode() for value in values}


def _whole(value: object) -> object:
    """A whole float as an int, so that 2.0 matches 2."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    apart = unicodedata.normalize("NFKD", text).casefold()
    return unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", apart).translate(_PLAIN_LETTERS))


def _codes(folded: str) -> list[tuple[str, int]]:
    """Each code without its punctuation, and how many parts it had."""
    if not _DIGIT.search(folded):
        return []
    codes = []
    for found in _JOINED.findall(folded):
        if _DIGIT.search(found) and not _ORDINAL.fullmatch(found):
            parts = _WORD.findall(found)
            code = "".join(parts)
            shortest = _SHORTEST_NUMBER_THAT_IS_A_CODE if code.isdigit() else _SHORTEST_CODE
            if len(code) >= shortest:
                codes.append((code, len(parts)))
    return codes


def _stems(words: list[str]) -> list[str]:
    if not hasattr(_stemmers, "english"):
        _stemmers.english = Stemmer.Stemmer("english")
    stem = _stemmers.english.stemWord
    return [stem(word) if word.isalpha() else word for word in words]


def _pairs(stretch: str) -> list[str]:
    """Where a script has no spaces, each two characters count as a word."""
    return [stretch[place : place + 2] for place in range(len(stretch) - 1)]


def _term(word: str) -> int:
    return zlib.crc32(word.encode()) & 0x7FFFFFFF
