"""Writes a request to OpenAI's Responses API."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from roundel.chat.output import output_format
from roundel.content.messages import Media, Part, ProviderStep, Reasoning, Text, ToolCall, ToolResult
from roundel.protocols.attachments import url_of
from roundel.protocols.models import Model, model_named
from roundel.protocols.openai.chat import function_of, json_schema_format
from roundel.protocols.prompt import TOOL_MODES, Json, Prompt, result_text, wire_id, wire_name
from roundel.protocols.schema_parts import without
from roundel.protocols.servers import Server

MEDIA = ("image", "image_url", "image_file", "pdf", "pdf_url", "pdf_file")
_CALL_IDS = r".{1,64}"
_PROVIDER_TOOLS: dict[str, Json] = {
    "web_search": {"type": "web_search"},
    "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
}
_BREAKPOINT = {"mode": "explicit"}


@lru_cache(maxsize=256)
def on_responses(name: str, at_openai: bool) -> Model:
    """What a model accepts on this API. `at_openai` says that the server is OpenAI or Azure."""
    model = model_named(name).without("stop", "seed", "frequency_penalty", "presence_penalty")
    return model.replace(tools_need_no_reasoning=False, reads_schema=model.reads_schema or at_openai)


def request_body(prompt: Prompt, server: Server, *, store: bool, held_ids: Mapping[str, str]) -> Json:
    """A streaming request. `held_ids` gives the server's own id for each call that it holds and we renamed."""
    options = prompt.options
    model = prompt.accepts
    output = output_format(options.response_format)
    at_openai = server.output == "strict"
    is_held = store or bool(options.conversation_id)
    items = _input(prompt, held_ids)
    body: Json = {"model": prompt.model, "input": items, "stream": True, "store": store}
    body |= prompt.settings("temperature", "top_p")
    # Other servers take a schema and then ignore it.
    needs_schema_in_words = output and output.schema and not at_openai
    instructions = prompt.instructions(output if needs_schema_in_words else None)
    # A held conversation keeps its input, so there every change of instructions would be added to the last.
    if instructions and (model.caches_instructions or is_held):
        body["instructions"] = instructions
    elif instructions:
        items.insert(0, {"type": "message", "role": "developer", "content": instructions})
    takes_breakpoints = model.cache_breakpoints and "prompt_cache_breakpoint" not in model.refuses
    if takes_breakpoints and at_openai and not is_held:
        _mark_for_caching(items)
    if "include" not in model.refuses:
        body["include"] = ["reasoning.encrypted_content"]
    if options.max_tokens is not None:
        body["max_output_tokens"] = options.max_tokens
    if options.reasoning_effort:
        body["reasoning"] = {"effort": options.reasoning_effort}
    if options.conversation_id:
        body["previous_response_id"] = options.conversation_id
    if prompt.tools or options.provider_tools:
        body |= _tools(prompt)
    if output and output.schema:
        body["text"] = {"format": {"type": "json_schema", "strict": False, **json_schema_format(output, server)}}
    elif output:
        body["text"] = {"format": {"type": "json_object"}}
        items.insert(0, {"role": "system", "content": "Answer in JSON."})  # the word must be in `input` itself
    return body


def _mark_for_caching(items: list[Json]) -> None:
    """The server marks only the end of a prompt, which the next turn does not repeat if a run added context to it.

    So mark what is sure to be repeated: the instructions, and the questions of the two turns before this one.
    """
    marked = list(islice(_answered_questions(items), 2))
    if items and items[0].get("role") == "developer":
        marked.append(items[0])
    for item in marked:
        blocks = item["content"]
        if type(blocks) is str:
            blocks = [{"type": "input_text", "text": blocks}]
        item["content"] = [*blocks[:-1], {**blocks[-1], "prompt_cache_breakpoint": _BREAKPOINT}]


def _answered_questions(items: list[Json]) -> Iterator[Json]:
    """The user's messages that the model answered next, newest first."""
    is_answered = False
    for item in reversed(items):
        role = item.get("role")
        if role == "assistant":
            is_answered = True
        elif role == "user" and is_answered:
            yield item
            is_answered = False


def _tools(prompt: Prompt) -> Json:
    # Unless told otherwise, this API makes a tool strict, and so every optional argument required.
    tools = [{"type": "function", "strict": False, **function_of(tool)} for tool in prompt.tools]
    tools += prompt.provider_tools(_PROVIDER_TOOLS)
    fields: Json = {"tools": tools, **prompt.settings("parallel_tool_calls")}
    choice = prompt.options.tool_choice
    if choice in TOOL_MODES:
        fields["tool_choice"] = choice
    elif choice:
        fields["tool_choice"] = {"type": "function", "name": choice}
    return fields


def _input(prompt: Prompt, held_ids: Mapping[str, str]) -> list[Json]:
    items: list[Json] = []
    for message in prompt.messages:
        if type(message.content) is str:
            items.append({"type": "message", "role": message.role, "content": message.content})
        elif message.role == "assistant":
            items += _reply_items(message.parts, prompt.issuer)
        elif message.role == "tool":
            items += [_result(result, held_ids) for result in message.tool_results]
        else:
            items.append({"type": "message", "role": message.role, "content": _content(message.parts) or ""})
    return items


def _reply_items(parts: Sequence[Part], issuer: str) -> list[Json]:
    """An earlier reply as input items.

    The API refuses reasoning without the item that followed it, and that item's id without the reasoning. So a reply
    goes back either whole, with its ids, or with no ids, no reasoning and none of the provider's steps.
    """
    items = _all_items(parts, issuer)
    while items and items[-1]["type"] == "reasoning":
        items.pop()
    plain = [item for item in items if item["type"] in ("message", "function_call")]
    if len(plain) < len(items) and all(map(_can_go_back, items)):
        return [_as_output(item) if item["type"] == "message" else item for item in items]
    return [without(item, "id") for item in plain]


def _can_go_back(item: Json) -> bool:
    if item["type"] == "reasoning" and not item.get("encrypted_content"):
        return False
    return bool(item.get("id"))


def _all_items(parts: Sequence[Part], issuer: str) -> list[Json]:
    items: list[Json] = []
    heading: Json = {}  # the id and phase of the next text, which the reader kept in a Reasoning part
    for part in parts:
        if type(part) is Reasoning and part.provider == issuer:
            if part.opaque and part.opaque["type"] == "message":
                heading = part.opaque
            else:
                items.append(part.opaque or {"type": "reasoning"})
        elif type(part) is Text and part.text:
            items.append({"type": "message", "role": "assistant", "content": part.text, **heading})
            heading = {}
        elif type(part) is ToolCall:
            call = {"call_id": wire_id(part.id, _CALL_IDS), "name": wire_name(part.name)}
            id = part.opaque["id"] if part.provider == issuer else None
            items.append({"type": "function_call", "id": id, **call, "arguments": part.arguments_json})
        elif type(part) is ProviderStep and part.provider == issuer and part.opaque:
            items.append(part.opaque)
    return items


def _as_output(message: Json) -> Json:
    text = {"type": "output_text", "text": message["content"], "annotations": []}
    return {**message, "status": "completed", "content": [text]}


def _result(result: ToolResult, held_ids: Mapping[str, str]) -> Json:
    text = result_text(result)
    return {
        "type": "function_call_output",
        "call_id": held_ids.get(result.call_id) or wire_id(result.call_id, _CALL_IDS),
        "output": _content([Text(text), *result.media]) if result.media else text,
    }


def _content(parts: Sequence[Part]) -> list[Json]:
    content: list[Json] = []
    for part in parts:
        if type(part) is Text and part.text:
            content.append({"type": "input_text", "text": part.text})
        elif type(part) is Media:
            content.append(_media(part))
    return content


def _media(media: Media) -> Json:
    url = url_of(media)
    if media.kind == "image" and url:
        return {"type": "input_image", "detail": "auto", "image_url": url}
    if media.kind == "image":
        return {"type": "input_image", "detail": "auto", "file_id": media.file_id}
    if media.data:
        return {"type": "input_file", "filename": media.name or "document.pdf", "file_data": url}
    if url:
        return {"type": "input_file", "file_url": url}
    return {"type": "input_file", "file_id": media.file_id}
