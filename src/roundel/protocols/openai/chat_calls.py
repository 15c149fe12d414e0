"""Puts tool calls together from the fragments in a Chat Completions stream."""

from msgspec import Struct, json

from roundel.chat.builder import Draft, ReplyBuilder, parse_arguments
from roundel.protocols.prompt import Json

_MAX_PARSES = 8
_MAX_NAME = 128


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: str | Json | None = None


class Fragment(Struct, gc=False):
    """An item of a delta's `tool_calls`."""

    index: int | None = None
    id: str | int | None = None
    type: str | None = None
    function: _Function | None = None
    extra_content: Json | None = None


class _Call:
    __slots__ = ("draft", "early_arguments", "extra_content", "id", "index", "named_again", "parses")

    def __init__(self, id: str | None, index: int | None) -> None:
        self.id = id
        self.index = index
        self.draft: Draft | None = None  # None until the name has come
        self.early_arguments: list[str] = []  # those that came before the name
        self.extra_content: Json | None = None
        self.named_again = False
        self.parses = 0

    def whole_arguments(self) -> Json | None:
        """The arguments, if they are complete. Parsing is rationed, so that no stream can make it quadratic."""
        if not (self.draft and self.draft.pieces and self.draft.pieces[-1].rstrip().endswith("}")):
            return None
        self.parses += 1
        if self.parses > _MAX_PARSES:
            return None
        return parse_arguments("".join(self.draft.pieces))


class CallAssembler:
    """Decides which call each fragment belongs to. Servers omit, repeat and reuse both ids and indexes."""

    def __init__(self, reply: ReplyBuilder) -> None:
        self._reply = reply
        self._calls: list[_Call] = []
        self._by_id_and_index: dict[tuple[str | None, int | None], _Call] = {}
        self._latest: _Call | None = None
        self._arguments: list[str] = []  # more of the latest call's, which have arrived together

    def read(self, fragment: Fragment) -> bool:
        """Add a fragment, and say whether it began a call."""
        function = fragment.function or _Function()
        given = function.arguments
        latest = self._latest
        only_adds = type(given) is str and not (fragment.id or function.name or fragment.extra_content)
        if only_adds and latest and latest.index == fragment.index and not latest.named_again:
            self._arguments.append(given)  # type: ignore[arg-type]
            return False

        self.write_arguments()
        id = str(fragment.id) if fragment.id else None
        name = function.name or ""
        arguments = json.encode(given).decode() if isinstance(given, dict) else given or ""
        call = self._find(id, fragment.index, name)
        if call and call.draft:
            draft = call.draft
            if name:
                call.named_again = True
            if name and name != draft.name:
                if draft.pieces or fragment.type or fragment.index is None or len(draft.name) > _MAX_NAME:
                    call = None
                else:  # the name is arriving in pieces
                    draft.name += name
            elif call.named_again and arguments.lstrip().startswith("{"):
                whole = call.whole_arguments()
                if whole is not None and whole == parse_arguments(arguments):
                    arguments = ""  # the same call, said again in full
                elif whole is not None:  # another call of the same tool
                    call = None
                    name = draft.name

        is_new = call is None
        if call is None:
            call = _Call(id, fragment.index)
            self._calls.append(call)
        self._add(call, id, fragment, name, arguments)
        self._latest = call if call.draft and call.index is not None else None
        return is_new

    def write_arguments(self) -> None:
        """Pass on what has been gathered, as one update."""
        if self._arguments:
            assert self._latest and self._latest.draft
            arguments = "".join(self._arguments)
            self._arguments.clear()
            self._reply.arguments(self._latest.draft, arguments)

    def close(self, loose_signature: Json | None) -> None:
        """Finish the calls. A signature that came outside any belongs to the first, where Gemini looks for it."""
        self.write_arguments()
        for call in self._calls:
            if not call.draft and any(call.early_arguments):
                self._begin(call, "")  # the model is told that there is no such tool
            if not call.draft and not loose_signature:
                loose_signature = call.extra_content
        for call in self._calls:
            if call.draft:
                call.draft.opaque = call.extra_content or loose_signature or None
                loose_signature = None

    def _find(self, id: str | None, index: int | None, name: str) -> _Call | None:
        known = self._by_id_and_index
        if id and (id, index) in known:
            return known[id, index]
        call = self._calls[-1] if index is None and self._calls else known.get((None, index))
        if call is None:
            return known.get((id, None)) if id and not name else None
        # A new id begins a new call only together with a name: some servers make one up for every fragment.
        if id and name and call.draft and (call.id or call.draft.pieces):
            return None
        return call

    def _add(self, call: _Call, id: str | None, fragment: Fragment, name: str, arguments: str) -> None:
        call.id = call.id or id
        call.extra_content = fragment.extra_content or call.extra_content
        known = self._by_id_and_index
        known[None, call.index] = call
        known[call.id, call.index] = call
        known[call.id, None] = call
        if call.draft:
            self._reply.arguments(call.draft, arguments)
        else:
            call.early_arguments.append(arguments)
            if name:
                self._begin(call, name)

    def _begin(self, call: _Call, name: str) -> None:
        call.draft = self._reply.call(name, call.id)
        self._reply.arguments(call.draft, "".join(call.early_arguments))
