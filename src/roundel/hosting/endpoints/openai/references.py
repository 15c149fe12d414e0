"""Follows references to the caller's own stored items, which the AI SDK sends for each earlier answer."""

from collections import Counter

from msgspec import structs

from roundel.content.messages import Message
from roundel.errors import RequestError
from roundel.hosting.endpoints.openai.records import Address, note_of
from roundel.protocols.openai.server import ParameterError
from roundel.protocols.openai.server_events import ItemId
from roundel.protocols.openai.server_responses import Item, ResponsesRequest, StoredText
from roundel.runtime.access import Access


def continue_from_approval(given: ResponsesRequest) -> None:
    """If a transcript ends in answers to approvals, change the request into one that continues the response that asked.

    That response has the rest of the transcript. Answers further back have had their effect, and are left out.
    """
    if given.previous_response_id or not isinstance(given.input, list):
        return
    items = given.input
    answers = [index for index, item in enumerate(items) if item.type == "mcp_approval_response"]
    if not answers:
        return
    last_from_model = max((index for index, item in enumerate(items) if item.is_from_model), default=-1)
    new_answers = [index for index in answers if index > last_from_model]
    if not new_answers:
        given.input = [item for item in items if item.type != "mcp_approval_response"]
        return
    address = _asked_in(items[new_answers[-1]])
    if address:
        first = min(index for index in new_answers if _asked_in(items[index]) == address)
        given.previous_response_id = address.id
        given.input = [*_results_before(items, first), *items[first:]]


def _asked_in(answer: Item) -> Address | None:
    id = ItemId.parse(answer.approval_request_id or "")
    if id is None or id.response is None:
        return None
    return Address.of_item(id)


def _results_before(items: list[Item], answer: int) -> list[Item]:
    """The results of the caller's own calls that stand right before an answer, and so belong to the same step."""
    results = []
    for item in reversed(items[:answer]):
        if item.type == "function_call_output":
            results.append(item)
        elif item.is_from_model or not item.is_reference:  # a reference to an approval request is passed over
            break
    return results[::-1]


async def resolve_references(access: Access, given: ResponsesRequest) -> None:
    """Replace each reference in the request's input with the item that it names.

    The last goes first: its thread has the transcript that led to it, so one read usually finds them all.
    """
    if not isinstance(given.input, list) or not any(item.is_reference for item in given.input):
        return
    stored_items = _StoredItems(access, given.input)
    resolved: list[Item] = []
    for index, item in reversed(list(enumerate(given.input))):
        if not item.is_reference:
            resolved.append(item)
            continue
        id = ItemId.parse(item.id or "")
        if id and id.kind == "mcpr":  # its answer says all that there is to say
            continue
        stored = await stored_items.find(id) if id else None
        if stored is None:
            raise ParameterError(f"input[{index}].id", "There is no such stored item.", "item_not_found")
        resolved.append(stored)
    given.input = resolved[::-1]


class _StoredItems:
    """Looks up the items that one request refers to.

    They count as part of the body, once for each reference, since a short request could otherwise grow to any size.
    """

    def __init__(self, access: Access, items: list[Item]) -> None:
        self._access = access
        ids = [ItemId.parse(item.id or "") for item in items if item.is_reference]
        self._missing = Counter((id.kind, id.own) for id in ids if id)
        self._size = 0
        self._texts: dict[str, str] = {}
        self._calls: dict[str, Item] = {}

    async def find(self, id: ItemId) -> Item | None:
        if self._item(id) is None and id.response:
            await self._read_thread(Address.of_item(id))
        return self._item(id)

    async def _read_thread(self, address: Address) -> None:
        saved = await self._access.read(address.thread, address.run)
        if saved is None or note_of(saved.session.contents.run) is None:
            return
        await saved.session.load()
        history = saved.session.history
        for message in history.visible(history.branch):
            if message.role == "assistant":
                self._keep_wanted(message)

    def _keep_wanted(self, message: Message) -> None:
        times = self._missing.pop(("msg", message.id), 0)
        if times:
            self._texts[message.id] = message.text
            self._count(times * len(message.text))
        for call in message.tool_calls:
            times = self._missing.pop(("fc", call.id), 0)
            if times:
                arguments = call.arguments_json
                self._calls[call.id] = Item("function_call", call_id=call.id, name=call.name, arguments=arguments)
                self._count(times * len(arguments))

    def _count(self, size: int) -> None:
        self._size += size
        limit = self._access.runtime.limits.body_bytes
        if self._size > limit:
            message = f"The items that input refers to are larger than {limit:,} bytes together (body_bytes)."
            raise RequestError(413, "body_too_large", message)
        if self._access.hold:
            self._access.hold.take(size)

    def _item(self, id: ItemId) -> Item | None:
        if id.kind == "msg" and id.own in self._texts:
            return StoredText(id=str(id), role="assistant", content=self._texts[id.own], message_id=id.own)
        if id.kind == "fc" and id.own in self._calls:
            return structs.replace(self._calls[id.own], id=str(id))
        return None
