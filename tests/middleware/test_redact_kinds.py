import base64
import random
import re
import uuid
from datetime import UTC, datetime

import pytest

from roundel import Media, Message, Text
from roundel.errors import UsageError
from roundel.middleware import Redact
from roundel.middleware.scanning import Scanner
from roundel.testing import ScriptedClient
from tests.middleware.guarding import Chunked, cut

KEY = "sk-proj-" + "Ab3_x-9Z" * 6
PEM = "-----BEGIN RSA PRIVATE KEY-----\n" + ("MIIEow+/" * 8 + "\n") * 6 + "-----END RSA PRIVATE KEY-----"
VALUES = {
    "card": [
        "4111111111111111",
        "4111 1111 1111 1111",
        "4111-1111-1111-1111",
        "4111 - 1111 - 1111 - 1111",
        "4111  1111  1111  1111",
        "4111.1111.1111.1111",
        "4111\u00a01111\u00a01111\u00a01111",
        "4111–1111–1111–1111",
        "4111\n1111\n1111\n1111",
        "41111111 11111111",
        "４１１１ １１１１ １１１１ １１１１",
        "5555 5555 5555 4444",
        "2223 0031 2200 3222",
        "3782 822463 10005",
        "3782 8224 6310 005",
        "3056 930902 5904",
        "6011 1111 1111 1117",
        "6205 5000 0000 0000 004",
    ],
    "iban": [
        "DE89370400440532013000",
        "DE89 3704 0044 0532 0130 00",
        "de89 3704 0044 0532 0130 00",
        "DE 89 370 400 44 0532013000",
        "GB29 NWBK 6016 1331 9268 19",
        "NL91ABNA0417164300",
        "FR14 2004 1010 0505 0001 3M02 606",
        "BE68-5390-0754-7034",
        "NO93 8601 1117 947",
        "MT84 MALT 0110 0001 2345 MTLC AST0 01S",
    ],
    "email": ["ada@example.com", "Ada.L+shop@mail.example.co.uk", "o'neil@example.ie", "jörg@müller.example"],
    "phone": [
        "+1 415 555 2671",
        "+14155552671",
        "+1 (415) 555-2671",
        "(415) 555-2671",
        "415-555-2671",
        "415.555.2671",
        "1-800-555-0199",
        "+44 (0)20 7946 0958",
        "(+49) 30 901820",
        "0044 20 7946 0958",
        "020 7946 0958",
        "07911 123456",
        "07911123456",
        "030/1234567",
        "06 12 34 56 78",
        "06.12.34.56.78",
        "+91 98765 43210",
        "(02) 9876 5432",
    ],
    "api_key": [KEY, "ghp_" + "a1B2" * 9, "AKIA" + "ABCD2345" * 2, "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhZGEifQ.c2ln", PEM],
}
SETTINGS = ["{}", "It is {}.", "Use {}, please", "({})", '{{"to":"x\\n{}"}}', "我的是{}谢谢", "a,7,{},b"]
IN_CONTEXT = {
    "4111 1111 1111 1111 12/27": "[card] 12/27",
    "card4111 1111 1111 1111": "card[card]",
    "order 1234 4111 1111 1111 1111": "order 1234 [card]",
    "4111111111111111 5555555555554444": "[card] [card]",
    "BE68 5390 0754 7034 from now on": "[iban] from now on",
    "call me on 4155552671 today": "call me on [phone] today",
    "My phone number is 612 345 678.": "My phone number is [phone].",
    '{"phone": "4155552671"}': '{"phone": "[phone]"}',
    "Authorization: Bearer " + "x1" * 16: "Authorization: Bearer [api_key]",
    "https://shop.example/?to=ada%40example.com&x=1": "https://shop.example/?to=[email]&x=1",
}
HARMLESS = [
    "4111 1111 1111 1112",
    "DE89 3704 0044 0532 0130 01",
    "Order 4155552671 and order #415-555-2671, invoice no. 0301 234567",
    "403-1234567-1234567 and ORD-415-555-2671 and 0001234567",
    "2027-01-04, 04.01.2027 10:30, 01/04/2027, 04-01-27, 2027-01-04T15:00:00+01:00, 20270104150000",
    "Call me on 04.01.2027, or call 09.00-17.30",
    "1798000000 and 1798000000000",
    "0.4111111111111111 and 4111.111111111111 and +1234567.89 and 1,234,567.89 and 1 234 567",
    "550e8400-e29b-41d4-a716-446655440000 and a4111111111111111f",
    "49163640-3753-3606-cff1-6af0322dbfb2 and 5ab114db-c2a1-2f67-be85-3ab491122eb7",
    "ISBN 978-0-306-40615-7, EAN 4006381333931, 1Z999AA10123456784",
    "192.168.100.200, v10.200.3000, 94103-1234",
    "logo@2x.png, @ada, react@18.2.0, task-management-and-planning-for-teams",
]


async def sent(text, *rules, **settings):
    client = ScriptedClient("Noted.")
    await client.use(Redact(*rules, **settings)).complete(text)
    return client.requests[0].messages[0]


@pytest.mark.parametrize("kind", VALUES)
async def test_values_are_found_as_people_type_them(kind):
    for value in VALUES[kind]:
        for setting in SETTINGS:
            assert (await sent(setting.format(value))).text == setting.format(f"[{kind}]")


async def test_what_stands_around_a_value_stays():
    assert {text: (await sent(text)).text for text in IN_CONTEXT} == IN_CONTEXT


async def test_order_numbers_dates_and_ids_stay():
    assert [(await sent(text)).text for text in HARMLESS] == HARMLESS


async def test_only_the_named_kinds_go_and_kept_values_stay():
    message = await sent("ada@example.com, Help@shop.example, 415-555-2671", "email", keep=["help@shop.example"])
    assert message.text == "[email], Help@shop.example, 415-555-2671"


async def test_a_pattern_and_a_function():
    message = await sent("EMP-12 is Ada, card", re.compile(r"(?i)emp-\d+|red"), lambda text: text.replace("Ada", "A."))
    assert message.text == "[redacted] is A., card"


async def test_a_value_that_is_split_between_parts():
    message = await sent(Message("user", [Text("4111 1111 "), Text("1111 1111")]))
    assert message.text == "[card]"


@pytest.mark.parametrize(
    ("media_type", "encoding"),
    [("text/plain", "utf-8-sig"), ("text/csv", "utf-16"), ("application/vnd.ms-excel", "cp1252")],
)
async def test_a_text_file_keeps_its_encoding(media_type, encoding):
    def file(card):
        return base64.b64encode(f"José;{card}\r\n".encode(encoding)).decode()

    given = Media("document", media_type, file("4111111111111111"), name="ada@example.com list")
    [part] = (await sent(Message("user", [given]))).parts
    assert (part.data, part.name) == (file("[card]"), "[email] list")


async def streamed(pieces, redact):
    async with Chunked(lambda request: pieces).use(redact).stream("Go") as stream:
        updates = [update.text async for update in stream if update.text]
        return updates, (await stream.response()).text


@pytest.mark.parametrize(
    "rules", [(), ("card",), ("phone", re.compile(r"\bEMP-\d+\b|(?<=pin )\d{4}"), re.compile(r"(?s)<a>.*?</a>"))]
)
async def test_any_cutting_gives_what_the_whole_text_gives(rules):
    words = [*(value for values in VALUES.values() for value in values), *IN_CONTEXT, *HARMLESS]
    words += ["EMP-12", "pin 1234", "<a>", "</a>", "call", "order", "12", "4111", "at", "A4", "\\n", "it's", "é"] * 4
    chance, redact = random.Random(1), Redact(*rules)
    for _ in range(400):
        text = "".join(chance.choice(words) + chance.choice([" ", " ", ". ", "\n", "", "-"]) for _ in range(4))
        updates, whole = await streamed(cut(text, chance), redact)
        assert "".join(updates) == whole, text


async def test_only_what_could_begin_a_value_is_held_back():
    pieces = ["Your", " card", " 4111 11", "11 1111 1111", " is", " valid until 20", "27, Ada", "."]
    updates, _ = await streamed(pieces, Redact("card"))
    assert updates == ["Your", " card", " ", "[card] is", " valid until ", "2027, Ada", "."]
    updates, _ = await streamed(["Write", " to", " ada", "@example", ".com", " 今天"], Redact("email"))
    assert updates == ["Write ", "to ", "[email] 今天"]


@pytest.mark.parametrize("unit", ["4111 ", "1", "a.", "a@", "+1 ", "DE89 ", "sk-", "eyJ", "call 0", "-----BEGIN "])
async def test_a_hostile_stream_is_read_only_a_few_times_over(unit, monkeypatch):
    """benchmarks/guards.py has the times."""
    read, search = [], Scanner.undecided_from

    def counted(self, text, start):
        read.append(len(text) - start)
        return search(self, text, start)

    monkeypatch.setattr(Scanner, "undecided_from", counted)
    text = unit * (20_000 // len(unit))
    updates, whole = await streamed(re.findall(r"(?s).{1,16}", text), Redact())
    assert "".join(updates) == whole
    assert 0 < sum(read) < 10 * len(text)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"rule": "cards"}, "re.compile"),
        ({"rule": ["card"]}, "each on its own"),
        ({"rule": sent}, "cannot be async"),
        ({"rule": "card", "keep": "help@shop.example"}, "a list"),
        ({"rule": "card", "reveal_to": ["pay"]}, "needs a key"),
    ],
)
def test_mistakes_are_named(arguments, advice):
    with pytest.raises(UsageError, match=advice):
        Redact(arguments.pop("rule"), **arguments)


async def test_random_ids_dates_and_amounts_stay():
    chance, texts = random.Random(2), []
    for _ in range(500):
        moment = datetime.fromtimestamp(chance.randrange(1_500_000_000, 1_900_000_000), UTC)
        texts += [
            f"{uuid.UUID(int=chance.getrandbits(128))} {chance.getrandbits(160):040x}",
            f"{moment.isoformat()}, {moment:%d.%m.%Y %H:%M}, {moment:%m/%d/%y %H:%M}, {moment:%Y%m%d%H%M%S}",
            f"{chance.randrange(10**5, 10**13)}, {chance.random() * 10**5}, {chance.random() * 10**7:,.2f}",
            f"{chance.randrange(100, 999)}-{chance.randrange(10**7):07}-{chance.randrange(10**7):07}",
        ]
    assert (await sent("; ".join(texts))).text.split("; ") == texts
