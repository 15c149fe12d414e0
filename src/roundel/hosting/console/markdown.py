"""Markdown as HTML that runs nothing and loads nothing. The text is a model's or a user's, so it is not trusted."""

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from html import escape
from weakref import WeakValueDictionary

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from msgspec import Struct, json
from starlette.responses import Response

from roundel._util import thread_pool
from roundel.hosting.console.responses import respond
from roundel.hosting.gate import Visit
from roundel.runtime.limits import invalid

MAX_TEXTS = 200
MAX_CHARACTERS = 50_000
"""For one request. markdown.js keeps within them."""
_MAX_STEPS = 30_000
"""For one request too. Prose takes a step for every few characters, and unclosed brackets take more than one each."""
_SCHEME = re.compile(r"(?<!\w)https?\Z", re.IGNORECASE)
# Brackets count only in pairs, and the punctuation at the end is the sentence's.
_REST_OF_URL = re.compile(
    r"""://(?:[.,:;!?*_~']*+(?:[^\s<>()\[\]"`.,:;!?*_~'\u3000-\u303f\uff00-\uffef]|\([^\s<>()]*+\)))++"""
)


class _Texts(Struct):
    texts: list[str]


class _TooIntricateError(Exception):
    pass


def _pace(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that matches nothing. It runs at each step of the parser, to bound the work and to share the GIL."""
    step = next(state.env["steps"], None)
    if step is None:
        raise _TooIntricateError
    if not step % 32:
        time.sleep(0)  # or the event loop would wait 5 ms for the GIL after each of its system calls
    return False


def _bare_url(state: StateInline, silent: bool) -> bool:
    """Makes a link of a web address in running text. The parser stops at its colon, with the scheme already read."""
    if silent or state.linkLevel or state.src[state.pos] != ":":
        return False
    scheme = _SCHEME.search(state.pending[-6:])
    rest = _REST_OF_URL.match(state.src, state.pos, state.posMax) if scheme else None
    if not scheme or not rest:
        return False
    url = scheme[0] + rest[0]
    state.pending = state.pending.removesuffix(scheme[0])
    state.push("link_open", "a", 1).attrs = {"href": state.md.normalizeLink(url)}
    state.push("text", "", 0).content = url
    state.push("link_close", "a", -1)
    state.pos = rest.end()
    return True


class _Parser(MarkdownIt):
    def __init__(self, *extensions: str) -> None:
        super().__init__("commonmark", {"html": False, "breaks": True, "tasklists": True})
        self.enable(["strikethrough", *extensions])
        self.block.ruler.before("table", "pace", _pace)
        self.inline.ruler.before("text", "pace", _pace)
        self.inline.ruler.after("text", "bare_url", _bare_url)

    def validateLink(self, url: str) -> bool:
        # Not relative ones either: they would lead into the host, with whatever cookies the user has there.
        return url.lower().startswith(("http://", "https://", "mailto:"))


_decoder = json.Decoder(_Texts)
_with_tables = _Parser("table")
_without_tables = _Parser()
# One thread of its own, so that however much is asked for, tools and stores still get theirs.
_worker = thread_pool(1, "roundel-markdown")
# A caller has one request at a time in the worker's queue, so nobody waits behind all of another's.
_turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


async def render_markdown(visit: Visit) -> Response:
    """POST `{"texts": [...]}`, and get `{"html": [...]}`."""
    texts = (await visit.read_json(_decoder)).texts
    if len(texts) > MAX_TEXTS or sum(map(len, texts)) > MAX_CHARACTERS:
        raise invalid(f"texts may have {MAX_TEXTS} items and {MAX_CHARACTERS:,} characters in all.")
    loop = asyncio.get_running_loop()
    caller = visit.ctx.caller
    steps = iter(range(_MAX_STEPS))
    async with _turns.setdefault((loop, caller.tenant, caller.user), asyncio.Lock()):
        html = await loop.run_in_executor(_worker, lambda: [_render(text, steps) for text in texts])
    return respond(json.encode({"html": html}))


def _render(text: str, steps: Iterator[int]) -> str:
    # Short rows are padded to the header's width, so a few kilobytes could ask for millions of cells.
    lines = text.replace("\r", "\n").split("\n")
    most_cells = len(lines) * max(line.count("|") for line in lines)
    parser = _with_tables if most_cells <= 2 * len(text) else _without_tables
    try:
        tokens = parser.parse(text, {"steps": steps})
    except _TooIntricateError:
        return f"<pre>{escape(text)}</pre>"
    room = 10 * len(text)
    for token in tokens:
        style = token.attrs.pop("style", None)
        if style:  # a column's alignment: the page's policy forbids inline styles
            token.attrs["class"] = str(style).replace("text-align:", "align-")
        if token.children:
            token.children = _images_as_links(token.children)
        for link in (child for child in token.children or () if child.type == "link_open"):
            # One long address can be referred to thousands of times.
            room -= sum(len(str(value)) for value in link.attrs.values())
            if room >= 0:
                link.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
            else:
                link.attrs = {}
    return str(parser.renderer.render(tokens, parser.options, {}))


def _images_as_links(tokens: Sequence[Token]) -> list[Token]:
    """The tokens, with a link for each image. Loading one would send a stranger whatever a model put in its address."""
    replaced: list[Token] = []
    for token in tokens:
        if token.type == "image":
            replaced += [
                Token("link_open", "a", 1, attrs={"href": token.attrs["src"]}),
                Token("text", "", 0, content=f"Image: {token.content}" if token.content else "Image"),
                Token("link_close", "a", -1),
            ]
        else:
            replaced.append(token)
    return replaced
