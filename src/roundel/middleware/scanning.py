"""Finds guarded values in a text, with the same result whether it comes whole or in pieces."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import regex

from roundel.middleware.checks import CheckFailed, log_failure
from roundel.middleware.sensitive import KINDS, prose_for

Replace: TypeAlias = Callable[[str, str], str]
"""From a value's kind and the value, to what stands in its place."""

LONG_TEXT = 100_000
OWN_KIND = "redacted"
PLACEHOLDER = re.compile(rf"\[({'|'.join(KINDS)}|{OWN_KIND})(?::([a-z]{{10}}))?\]")
_NOTHING = re.compile("(?!)")
_LOOK_BACK = 128
_SHORT_HOLD = 256
_PATTERN_SECONDS = 1.0
_MOST_REMEMBERED = 50_000
_FLAGS = {re.IGNORECASE: regex.I, re.MULTILINE: regex.M, re.DOTALL: regex.S, re.VERBOSE: regex.X, re.ASCII: regex.A}


class _Rule(NamedTuple):
    """A pattern to search for. With no `kind`, what it finds is left as it is.

    `seconds` is the time-out for a user's pattern, whose search may not take linear time.
    """

    kind: str | None
    pattern: "regex.Pattern[str]"
    length: Callable[[str], int] = len
    hint: re.Pattern[str] | None = None
    seconds: float | None = None

    def find(self, text: str, start: int) -> "_Found | None":
        """The first value from `start` on."""
        seconds = self.seconds and self.seconds * (1 + len(text) / 1e6)
        while start <= len(text):
            match = self.pattern.search(text, start, concurrent=len(text) > LONG_TEXT, timeout=seconds)
            if match is None:
                break
            length = self.length(match[0])
            if length:
                return _Found(self, match.start(), match.start() + length)
            start = match.start() + 1
        return None


class _Found(NamedTuple):
    rule: _Rule
    start: int
    end: int


class Scanner:
    """The rules of one `Redact`. Of values that overlap, the first to begin is taken, and then the longest."""

    def __init__(self, rules: tuple[str | re.Pattern[str], ...], keep: frozenset[str]) -> None:
        kinds = {name: KINDS[name] for name in rules if isinstance(name, str)}
        self._rules = [
            _Rule(name, regex.compile(kind.pattern), kind.length, re.compile(kind.hint)) for name, kind in kinds.items()
        ]
        sources = [kind.pattern for kind in kinds.values()]
        own = [rule for rule in rules if not isinstance(rule, str)]
        if own:  # they might match the placeholders that an earlier pass left
            self._rules.append(_Rule(None, regex.compile(PLACEHOLDER.pattern)))
            sources.append(PLACEHOLDER.pattern)
        # The patterns that find a value which a text ends in the middle of, each with its time-out.
        self._unfinished: list[tuple[regex.Pattern[str], float | None]] = []
        if sources:
            self._unfinished.append((_unfinished("|".join(sources), 0), None))
        for pattern in own:
            flags = sum(theirs for ours, theirs in _FLAGS.items() if pattern.flags & ours)
            self._rules.append(_Rule(OWN_KIND, regex.compile(pattern.pattern, flags), seconds=_PATTERN_SECONDS))
            self._unfinished.append((_unfinished(pattern.pattern, flags), _PATTERN_SECONDS))
        self.kinds = {rule.kind for rule in self._rules}
        prose = _NOTHING if own else prose_for(kinds)
        self.match_prose = prose.fullmatch
        self._keep = {_normalised(value) for value in keep}
        self._clean: set[int] = set()  # hashes, so that no conversation's text is kept here

    def redact(self, text: str, replace: Replace, label: str = "") -> str:
        """The text with its values replaced.

        `label` is what comes before the text, such as its key in an object. It can tell a phone number from an id.
        """
        whole = label + text
        digest = hash(whole)
        if digest in self._clean:  # a thread's history comes by again with each model call
            return text
        pieces = []
        done = len(label)
        for kind, start, end in self.values(whole, done):
            pieces += [whole[done:start], self.stand_in(kind, whole[start:end], replace)]
            done = end
        if pieces:
            return "".join([*pieces, whole[done:]])
        if len(self._clean) >= _MOST_REMEMBERED:
            self._clean.clear()
        self._clean.add(digest)
        return text

    def stand_in(self, kind: str | None, value: str, replace: Replace) -> str:
        """What goes in a value's place, which is the value itself if it is to be kept."""
        if kind is None or _normalised(value) in self._keep:
            return value
        return replace(kind, value)

    def values(self, text: str, start: int) -> Iterator[tuple[str | None, int, int]]:
        """The kind, start and end of each value."""
        is_long = len(text) > LONG_TEXT  # other threads go on while `regex` searches, but not while `re` does
        upcoming = []  # each rule's next value
        for rule in self._rules:
            if rule.hint is None or is_long or rule.hint.search(text, start):
                found = rule.find(text, start)
                if found:
                    upcoming.append(found)
        while upcoming:
            first = min(upcoming, key=lambda found: (found.start, -found.end))
            yield first.rule.kind, first.start, first.end
            # A rule whose value overlaps the one just taken searches again from its end.
            later = [found if found.start >= first.end else found.rule.find(text, first.end) for found in upcoming]
            upcoming = [found for found in later if found]

    def undecided_from(self, text: str, start: int) -> int:
        """The first place where a value may begin that the text ends in the middle of, or else the text's end."""
        place = len(text)
        for pattern, seconds in self._unfinished:
            match = pattern.search(text, start, partial=True, concurrent=False, timeout=seconds)
            if match and match.start() < place:
                place = match.start()
        return place


@lru_cache(maxsize=256)
def scanner_for(rules: tuple[str | re.Pattern[str], ...], keep: frozenset[str]) -> Scanner:
    """A shared scanner. A scoped agent builds its `Redact` for each request, and compiling takes far longer."""
    return Scanner(rules, keep)


class StreamScanner:
    """One text that arrives in pieces. Only an end that could be the start of a value is held back."""

    __slots__ = ("_replace", "_scanner", "_start", "_text", "_unread", "_wait")

    def __init__(self, scanner: Scanner, replace: Replace) -> None:
        self._scanner = scanner
        self._replace = replace
        self._text = ""  # the end of what was let out, and from `_start` on what is held
        self._start = 0
        self._unread: list[str] | None = None  # pieces that are put aside, until `_wait` more characters have come
        self._wait = 0

    def feed(self, piece: str) -> str:
        """What can be let out now."""
        if self._unread is not None:
            self._unread.append(piece)
            self._wait -= len(piece)
            if self._wait > 0:
                return ""
            return self._release(is_last=False)
        start = self._start
        text = self._text + piece
        self._text = text
        prose = self._scanner.match_prose(text, start)
        if prose is None:
            return self._release(is_last=False)
        cut = prose.end("clear")
        self._start = cut
        if cut > 2 * _LOOK_BACK:
            self._forget_before(cut)
        return text[start:cut]

    def end(self) -> str:
        """The rest."""
        return self._release(is_last=True)

    def _release(self, *, is_last: bool) -> str:
        try:
            return self._scan(is_last=is_last)
        except TimeoutError as error:
            log_failure(error)
            raise CheckFailed from None

    def _scan(self, *, is_last: bool) -> str:
        scanner = self._scanner
        self._text += "".join(self._unread or ())
        text = self._text
        done = self._start
        cut = len(text) if is_last else scanner.undecided_from(text, done)
        values = scanner.values(text, done) if cut > done else ()
        out = ""
        for kind, start, end in values:
            if start >= cut:
                break
            out += text[done:start] + scanner.stand_in(kind, text[start:end], self._replace)
            done = end
            if end > cut:
                cut = scanner.undecided_from(text, end)
        self._forget_before(cut)
        held = len(text) - cut
        # To read a long value again for each piece of it would take quadratic time.
        self._unread = [] if held > _SHORT_HOLD else None
        self._wait = held // 4
        return out + text[done:cut]

    def _forget_before(self, cut: int) -> None:
        self._start = min(cut, _LOOK_BACK)
        self._text = self._text[cut - self._start :]


def _unfinished(source: str, flags: int) -> "regex.Pattern[str]":
    """A pattern that never matches in full. It matches in part wherever `source` would read up to a text's end."""
    line_end = "\n" if flags & regex.X else ""  # ends a comment
    return regex.compile(f"(?:{source}{line_end})(?s:.)(?!)", flags)


def _normalised(value: str) -> str:
    return re.sub(r"[\s()-]", "", value).casefold()
