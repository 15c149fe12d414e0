"""The client for OpenAI's Responses API."""

from collections.abc import Container
from typing import Any, Unpack

from roundel.chat.exchange import Request, Response
from roundel.chat.updates import Emit
from roundel.protocols.models import Model
from roundel.protocols.openai.responses import MEDIA, on_responses, request_body
from roundel.protocols.openai.responses_reader import ResponsesReader
from roundel.protocols.prompt import Json, Prompt
from roundel.providers.address import named_server
from roundel.providers.base import HttpClient, Settings


class OpenAIResponses(HttpClient):
    """OpenAI's Responses API, or that of the named `provider` or of the server at `base_url`.

    By default the server keeps nothing, and reasoning travels encrypted with the history. With `store=True` it holds
    the conversation: each response has a `conversation_id`, and an agent then sends only what is new.
    """

    _path = "responses"
    _reader = ResponsesReader
    _holds_conversations = True

    def __init__(
        self, model: str, *, provider: str | None = None, store: bool = False, **settings: Unpack[Settings]
    ) -> None:
        super().__init__(model, named_server(provider), store, **settings)
        self._store = store

    @property
    def _media(self) -> Container[str]:
        return MEDIA

    def _accepts(self, model: str) -> Model:
        return on_responses(model, self._server.output == "strict")

    def _body(self, prompt: Prompt, request: Request) -> Json:
        return request_body(prompt, self._server, store=self._store, held_ids=_held_call_ids(prompt, request))

    async def respond(self, request: Request, emit: Emit) -> Response[Any]:
        response = await super().respond(request, emit)
        if self._store:
            return response.replace(conversation_id=response.response_id)
        return response


def _held_call_ids(prompt: Prompt, request: Request) -> dict[str, str]:
    """The server's own id for each call in the conversation that it holds, by our id for that call."""
    if not (request.parent and prompt.options.conversation_id):
        return {}
    sent = {message.id for message in prompt.messages}
    held = [message for message in request.parent.history.branch if message.id not in sent]
    calls = [call for message in held for call in message.tool_calls]
    return {call.id: call.opaque["call_id"] for call in calls if call.provider == prompt.issuer}
