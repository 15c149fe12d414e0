import io
import unicodedata
import zipfile
from pathlib import Path

import docx
import pytest
from fpdf import FPDF
from PIL import Image

from roundel.knowledge import Document, DocumentError, Knowledge
from roundel.stores import MemoryStore
from tests.knowledge.support import Letters, listed

MARKDOWN = "# Returns\n\nSend it to the café.\n\n## Refunds\n\nThey take 5 days, and cost 0 €.\n"
HTML = (
    "<html><head>{}<style>p {{}}</style><script>track()</script></head><body><nav>Home</nav><h1>Returns</h1>"
    "<p>Send it\n   to the café.<img src='http://127.0.0.1:9/a.png'></p><h2>Refunds</h2>"
    "<p>They take 5&nbsp;days, and cost 0 €.</p><footer>Cookies</footer></body></html>"
)
CLEAN = [
    ("Returns", "Returns", None, "Send it to the café."),
    ("Returns", "Returns > Refunds", None, "They take 5 days, and cost 0 €."),
]


def word():
    document, file = docx.Document(), io.BytesIO()
    for level, (_, heading, _, text) in enumerate(CLEAN, 1):
        document.add_heading(heading.rpartition(" ")[2], level)
        document.add_paragraph(text)
    document.add_picture(picture())
    document.save(file)
    return file.getvalue()


def picture():
    file = io.BytesIO()
    Image.new("L", (8, 8)).save(file, "PNG")
    return file


def pdf(*pages, **encryption):
    """A page is a heading and a text, or None for a scan."""
    document = FPDF()
    document.set_font("helvetica")
    if encryption:
        document.set_encryption("owner", **encryption)
    for page in pages:
        document.add_page()
        if page is None:
            document.image(picture())
            continue
        document.start_section(page[0])
        document.multi_cell(60, text="\n".join(page))
    return bytes(document.output())


def zipped(name, content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, content)
    return file.getvalue()


@pytest.fixture
def knowledge():
    return Knowledge(MemoryStore(), embedder=Letters())


async def passages(knowledge):
    hits = await knowledge.search("anything", limit=100)
    return sorted(((hit.title, hit.heading, hit.page, hit.text) for hit in hits), key=lambda each: each[1] or "")


SAVED = {
    "clean.md": MARKDOWN.encode,
    "WINDOWS.MD": lambda: MARKDOWN.replace("\n", "\r\n").encode("utf-8-sig"),
    "notepad.md": lambda: MARKDOWN.replace("\n", "\r\n").encode("utf-16"),
    "mac.md": lambda: unicodedata.normalize("NFD", MARKDOWN).replace("\n", "\r").encode(),
    "pasted.md": lambda: (
        "\n\n" + MARKDOWN.replace("5 d", "5\xa0d").replace("Send", "Se\u200bnd").replace("\n", "  \n")
    ).encode(),
    "site.md": lambda: f"---\ntitle: Returns\ndate: 2027-01-04\n---\n{MARKDOWN}".encode(),
    "no-ending": MARKDOWN.encode,
    "page.html": HTML.format("").encode,
    "old.htm": lambda: HTML.format('<meta charset="ISO-8859-1"><title>Returns</title>').encode("cp1252"),
    "resaved.html": HTML.format('<meta charset="utf-16">').encode,
    "questions.html": lambda: (
        "<h1><b>Returns</b><a href='#top'>¶</a></h1><p>Send it to the café.</p><p hidden>Thanks for voting</p>"
        "<h2><button aria-controls=answer>Refunds</button></h2><p id=answer hidden>They take 5 days, and cost 0 €."
    ).encode(),
    "exported.md": lambda: f"{MARKDOWN}\n[image1]: <data:image/png;base64,{'iVBO' * 999}>\n".encode(),
    "word.docx": word,
}


@pytest.mark.parametrize("name", SAVED)
async def test_a_file_as_people_save_it_gives_the_passages_of_a_clean_one(knowledge, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name]())
    await knowledge.add(tmp_path / name)
    assert await passages(knowledge) == CLEAN


@pytest.mark.parametrize(
    ("name", "codec", "text"),
    [
        ("gb2312", "gbk", "朱镕基"),
        ("Shift_JIS", "cp932", "①返品"),
        ("euc-kr", "cp949", "똠방"),
        ("windows-874", "cp874", "คืน"),
    ],
)
async def test_a_pages_encoding_means_what_it_does_to_a_browser(knowledge, name, codec, text):
    await knowledge.add(Document("page.html", f"<meta charset={name}><p>{text}".encode(codec)))
    assert await passages(knowledge) == [(None, None, None, text)]


async def test_a_pages_paragraph_is_not_taken_for_a_heading_or_for_code(knowledge):
    await knowledge.add(Document("page.html", "<h1>A</h1><p># of days</p><p>~~~~~</p><h2>B</h2><p>a_b * c</p>"))
    assert [each[1::2] for each in await passages(knowledge)] == [("A", "\\# of days\n\n\\~~~~~"), ("A > B", "a_b * c")]


@pytest.mark.parametrize(("text", "query"), [("KIRMIZI", "k\u0131rm\u0131z\u0131"), ("Łódź", "lodz"), ("Đổi", "doi")])
async def test_a_letter_with_a_stroke_or_without_its_dot_is_found_as_the_plain_one(text, query):
    knowledge = Knowledge(MemoryStore(), embedder=None)
    await knowledge.add(Document("word", text))
    assert [hit.text for hit in await knowledge.search(query)] == [text]


@pytest.mark.parametrize("encryption", [{}, {"user_password": ""}], ids=["open", "only-printing-is-locked"])
async def test_a_pdf_keeps_its_pages_and_bookmarks_and_says_which_pages_are_scans(knowledge, encryption):
    long = "Connect the red wire to the terminal on the left before you switch anything on."
    data = pdf(("Setup", long), None, ("Warranty", "Two years."), **encryption)
    result = await knowledge.add(Document("download", data, title="Manual"))
    assert await passages(knowledge) == [("Manual", "Setup", 1, long), ("Manual", "Warranty", 3, "Two years.")]
    assert result.notes["download"].endswith("left out: 2.")


OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
UNREADABLE = {
    "scan.pdf": (lambda: pdf(None, None), "is a scan"),
    "locked.pdf": (lambda: pdf(("A", "b"), user_password="secret"), "is encrypted"),
    "half.pdf": (lambda: pdf(("A", "b"))[:200], "is damaged"),
    "login-page.pdf": (HTML.encode, "not what its name says"),
    "locked.docx": (lambda: OFFICE + "EncryptedPackage".encode("utf-16-le"), "is encrypted"),
    "1998.doc": (lambda: OFFICE, "old format"),
    "other.docx": (lambda: zipped("a.txt", "a"), "is damaged"),
    "swollen.docx": (lambda: zipped("word/document.xml", bytes(65 << 20)), "unpacks to more than 64 MiB"),
    "empty.txt": (bytes, "is empty"),
    "blank.md": (lambda: b" \r\n\r\n", "has no text"),
    "app.html": (lambda: b"<div id=root></div><script>draw()</script>", "has no text"),
    "ansi.txt": (lambda: "café".encode("cp1252"), "Save it as UTF-8"),
    "wide.txt": (lambda: "cafe au lait".encode("utf-16-le"), "UTF-16"),
    "textedit.txt": (lambda: rb"{\rtf1 hello}", "rich text"),
    "huge.txt": (lambda: bytes(33 << 20), "larger than 32 MiB"),
}


async def test_each_bad_file_is_named_with_its_cause_and_the_rest_of_its_folder_goes_in(knowledge, tmp_path):
    folder = tmp_path / "help"
    files = {name: make() for name, (make, _) in UNREADABLE.items()}
    files |= dict.fromkeys(
        ["a/good.md", "logo.png", ".DS_Store", "~$draft.docx", ".git/x.md", "../private.md"], b"Text"
    )
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    (folder / "link.md").symlink_to(tmp_path / "private.md")
    with pytest.raises(DocumentError, match=r"scan\.pdf is a scan.*The other 1 went in") as raised:
        await knowledge.add(folder, Path("missing.md"))
    result = raised.value.result
    causes = {name: cause for name, (_, cause) in UNREADABLE.items()}
    causes |= {"link.md": "leads out of its folder", "missing.md": "No such file"}
    assert {name: cause for name, cause in result.failed.items() if causes[name] not in cause} == {}
    assert result.failed.keys() == causes.keys()
    assert (result.skipped, result.done) == (["logo.png"], result.total)
    assert [each.id for each in await listed(knowledge)] == ["a/good.md"]


async def test_a_bad_new_version_leaves_the_old_one(knowledge):
    await knowledge.add(Document("returns.md", MARKDOWN))
    with pytest.raises(DocumentError, match=r"returns\.md is empty"):
        await knowledge.add(Document("returns.md", b""))
    assert await passages(knowledge) == CLEAN


@pytest.mark.parametrize("sentence", ["Sentence {} says a little more. ", "これは{}番目の文です。"])
async def test_a_long_section_is_split_between_sentences_and_loses_nothing(knowledge, sentence):
    sentences = [sentence.format(number) for number in range(900)]
    await knowledge.add(Document("long", f"# Long\n\n{''.join(sentences)}\n\n```\n# no heading\n```"))
    found = await passages(knowledge)
    assert {heading for _, heading, _, _ in found} == {"Long"}
    assert max(len(text.encode()) for *_, text in found) < 1300
    assert [each for each in sentences if not any(each.strip() in text for *_, text in found)] == []
