"""What card numbers, IBANs, addresses, phone numbers and keys look like, as people type them.

Every pattern does a bounded amount of work at each place in a text, or consumes what it has read, so that a search
takes linear time. Text may be JSON, in which a backslash and a letter are a line's end and no part of a word.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

_WORD_START = r"(?:(?<![A-Za-z\d])|(?<=\\[nrt]))"
_WORD_END = r"(?![A-Za-z\d])"
_SPACE = r" \t\u00a0\u2009\u202f\u3000\u200b"
_DASH = r"\-\u2010-\u2015\u2212"
_HEX = "[0-9A-Fa-f]"
_NO_UUID = rf"(?<!\b{_HEX}{{8}}-(?:{_HEX}{{4}}-){{0,3}})(?!{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-)"
_DIGITS = re.compile(r"\d+")


class Kind(NamedTuple):
    """`pattern` finds candidates, for the `regex` library. `length` says how much of one is a value, which may be 0.

    A text in which `hint` finds nothing has none.
    """

    pattern: str
    hint: str
    length: Callable[[str], int] = len


_CARD_GAP = rf"(?:[{_SPACE}]{{0,2}}(?:[{_DASH}./_]|\r?\n|\\n)[{_SPACE}]{{0,2}}|[{_SPACE}]{{1,3}})"
_CARD = (
    # Not the decimals of a number, nor part of an id. A word may touch a number that is typed in groups.
    rf"(?=\d)(?<!\d\.?){_NO_UUID}(?:{_WORD_START}|(?<![0-9][A-Fa-f])(?=\d{{4}}[ -]\d{{4}}))"
    rf"(?:\d{{12,19}}+|\d{{8}}|\d{{6}}|\d{{4}})(?:{_CARD_GAP}\d{{1,15}}+){{0,4}}{_WORD_END}"
)
# By the first digits: the lengths that each network issues.
_NETWORKS = [
    (re.compile(start), lengths)
    for start, lengths in [
        ("4", (16, 19)),  # Visa
        ("5[1-5]|222[1-9]|22[3-9]|2[3-6]|27[01]|2720", (16,)),  # Mastercard
        ("3[47]", (15,)),  # American Express
        ("30[0-5]|3[689]", (14, 16)),  # Diners Club
        ("352[89]|35[3-8]|220[0-4]", (16, 19)),  # JCB, Mir
        ("50|5[6-8]|6", (16, 18, 19)),  # Maestro, Discover, UnionPay, RuPay, Elo
        ("8[12]|9792", (16,)),  # RuPay, Troy
    ]
]


def _card_length(text: str) -> int:
    """How much of the text is a card number. An expiry date or a code often follows, so any group may be the last."""
    digits = ""
    length = 0
    for group in _DIGITS.finditer(text):
        if len(group[0]) > 4 and text[group.start() - 1 : group.start()] == ".":
            break  # a decimal fraction
        digits += _in_ascii(group[0])
        if len(digits) >= 14 and _is_card(digits):
            length = group.end()
        if len(group[0]) < 4:
            break
    return length


def _in_ascii(digits: str) -> str:
    if digits.isascii():
        return digits
    return "".join(str(int(digit)) for digit in digits)


def _is_card(digits: str) -> bool:
    """Whether a network issues such numbers, and this one passes the Luhn check."""
    if not any(len(digits) in lengths and start.match(digits) for start, lengths in _NETWORKS):
        return False
    doubled = sum(sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2])
    return (doubled + sum(map(int, digits[::-2]))) % 10 == 0


_IBAN_COUNTRIES = {
    15: "NO",
    16: "BE",
    18: "DK FI FK FO GL NL SD",
    19: "MK SI",
    20: "AT BA EE KZ LT LU MN XK",
    21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA",
    23: "AE GI IL IQ OM SO TL",
    24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST",
    26: "IS TR",
    27: "BI DJ FR GR IT MC MR SM",
    28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA",
    30: "JO KW MU YE",
    31: "MT SC",
    32: "LC",
    33: "RU",
}
_IBAN_GAP = rf"[{_SPACE}{_DASH}.\r\n]{{0,2}}"
_IBAN_BY_LENGTH = "|".join(
    rf"(?i:{countries.replace(' ', '|')}) ?[0-9]{{2}}(?:{_IBAN_GAP}[A-Za-z0-9]){{{length - 4}}}"
    for length, countries in _IBAN_COUNTRIES.items()
)
_IBAN = rf"(?=[A-Za-z]{{2}} ?[0-9]){_NO_UUID}(?:{_WORD_START}|(?<=IBAN))(?:{_IBAN_BY_LENGTH}){_WORD_END}"


def _iban_length(text: str) -> int:
    plain = "".join(filter(str.isalnum, text))
    if 2 * sum(map(str.isdigit, plain)) < len(plain):  # words, such as "at 10 we open the shop door"
        return 0
    number = "".join(str(int(each, 36)) for each in plain[4:] + plain[:4])
    if int(number) % 97 != 1:  # the check digits do not fit
        return 0
    return len(text)


# Not every script's letters: in Chinese or Thai, no space parts an address from the words around it.
_LETTER = r"\p{Latin}\p{Cyrillic}\p{Greek}0-9"
_EMAIL = (
    rf"(?:(?<![{_LETTER}_])(?!(?<=\\)[nrt])|(?<=\\[nrt]))[{_LETTER}_][{_LETTER}_.+'\-]{{0,63}}+(?:@|%40|\uff20)"
    rf"(?:[{_LETTER}][{_LETTER}\-]{{0,62}}+\.){{1,8}}"
    rf"(?!(?:png|jpe?g|gif|svg|webp)\b)[\p{{Latin}}\p{{Cyrillic}}]{{2,24}}+"  # not logo@2x.png
)

_PHONE_GAP = rf"[{_SPACE}{_DASH}./()]{{1,3}}"
_BRACKET = r"(?:\((?=\+?\d{1,5}\)))?"
_PHONE_WORD = (
    r"(?i:phone|\btel|mobile?|\bcell|\bcall|\bfax|whatsapp|\bsms|\btext me|\bring me|\breach me|\bmy number"
    r"|tel[eé]fono?|téléphone|\bhandy|móvil)"
    r"(?i:[\s_:=.#\"'\\]{0,4}(?:number|nummer|no|nr|is|me|us|her|him|back|at|on)){0,4}[\s:=.#\"'\\]{0,6}"
)
_ID_WORD = (
    r"(?i:order|invoice|\bref|reference|tracking|ticket|\bisbn|\bsku|\bid|serial|account)"
    r"(?i:[\s_]?(?:number|no|nr|id|is)){0,2}[\s:=.#\"'\\]{0,6}"
)
_PHONE = (
    rf"(?=[\d+(])(?<!\d[{_DASH}./:]?|#|[A-Za-z][{_DASH}/]){_WORD_START}"
    r"(?!(?<=\d{4} )\d{4} \d{4})(?:"  # not the middle of a long number in fours
    # With a country code.
    rf"(?:{_BRACKET}\+ ?[1-9]|00 ?[1-9](?=\d{{0,2}}{_PHONE_GAP}\d))\d{{0,14}}+(?:{_PHONE_GAP}\d{{1,12}}+){{0,7}}"
    # Any number that is said to be one.
    rf"|(?<={_PHONE_WORD}){_BRACKET}\d{{1,15}}+(?:{_PHONE_GAP}\d{{1,12}}+){{0,7}}"
    rf"|(?<!{_ID_WORD})(?:"
    # North America's.
    rf"(?:1{_PHONE_GAP})?(?:\([2-9]\d\d\)[ {_DASH}]?|[2-9]\d\d[ .{_DASH}])[2-9]\d\d[ .{_DASH}]\d{{4}}(?![{_DASH}.]\d)"
    # With the 0 that most other countries dial first: in groups, or a mobile's in one piece.
    rf"|{_BRACKET}0(?=[1-9](?:(?:{_PHONE_GAP})?\d){{8}})\d{{1,4}}+(?:{_PHONE_GAP}\d{{2,8}}+){{1,5}}"
    r"|0(?:1[5-7]\d{8,9}|7\d{9}|[467]\d{8})"
    rf")){_WORD_END}"
)
_DATE_OR_HOURS = re.compile(
    r"\d\d?([./-])\d\d?\1(?:\d{4}(?!\d)|\d\d(?!\d|\1))|\d{4}-\d\d-\d\d(?!\d)|\d\d[.]\d\d ?- ?\d\d[.]\d\d"
)
_AMOUNT = re.compile(r"\+ ?\d+\.\d+")


def _phone_length(text: str) -> int:
    """How much of the text is a phone number: as many groups as one can have. The rest belongs to the sentence."""
    if _DATE_OR_HOURS.match(text) or (_AMOUNT.fullmatch(text) and not re.match(r"\+\d\d?\.\d{9,}", text)):
        return 0
    fewest = 8 if "+" in text[:2] else 7
    most = 12 if re.match(r"\(?0[1-9]", text) else 15
    count = 0
    length = 0
    for group in _DIGITS.finditer(text):
        count += len(group[0])
        if fewest <= count <= most:
            length = group.end()
    return length


_TOKEN = r"[A-Za-z0-9_\-]"
_API_KEY = (
    rf"(?:(?<!{_TOKEN})|(?<=\\[nrt]))(?:"
    rf"(?:sk-|xai-|gsk_|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|AIza|pypi-)"
    rf"{_TOKEN}{{20,}}+"
    r"|(?:hf_|npm_|shpat_)[A-Za-z0-9]{30,}+"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9])"
    rf"|SG\.{_TOKEN}{{16,32}}+\.{_TOKEN}{{16,}}+"
    rf"|eyJ{_TOKEN}{{8,}}+\.{_TOKEN}{{8,}}+\.{_TOKEN}*+"  # a JSON Web Token
    r"|(?<=Bearer |(?i:api[_ -]?key|secret[_ ]?(?:access[_ ])?key|(?:access|auth)_token)[\"'\\ ]{0,2}[:=][\"'\\ ]{0,3})"
    r"[A-Za-z0-9_\-.~+/]{20,}+=*+"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[A-Za-z0-9+/=\s\\:,.]++|-(?!----))*+"
    r"(?:-----END [A-Z ]{0,40}+-----)?"
    r")"
)

KINDS = {
    "card": Kind(_CARD, r"\d{4}", _card_length),
    "iban": Kind(_IBAN, r"\d(?:(?<=[A-Za-z]{2}.)|(?<=[A-Za-z]{2} .))\d", _iban_length),
    "email": Kind(_EMAIL, r"@|%40|\uff20"),
    "phone": Kind(_PHONE, r"\d(?:\W{0,3}\d){6}", _phone_length),
    "api_key": Kind(_API_KEY, r"[A-Za-z0-9_\-.~+/]{20}|-----BEGIN"),
}

# A word, unless its end may be an IBAN's country, or a short name such as A4. White space follows it.
_WORD = (
    r"""["(*]{0,2}+(?:[A-Za-z][0-9]{1,3}+|[^\W\d_]{1,15}+(?:'[a-z]{1,2})?(?!(?<=[A-Za-z]{2}) (?:\d|\Z)))"""
    r"""[,.:;!?")*]{0,3}+\s"""
)


def prose_for(kinds: Collection[str]) -> re.Pattern[str]:
    """A quick test for the usual piece of an answer: words that are `clear` of these kinds, and then one to hold."""
    words = rf"(?<!\\)(?P<clear>(?:{_WORD}|\s)*+"
    if "email" in kinds:
        return re.compile(rf"{words})[A-Za-z]{{0,15}}+")
    if "api_key" in kinds or "iban" in kinds:
        return re.compile(rf"{words})")
    return re.compile(rf"{words}[A-Za-z]{{0,15}}+)")
