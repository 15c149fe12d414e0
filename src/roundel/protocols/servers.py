"""The model servers that we know by name: where they are, and how each departs from OpenAI's format."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

from msgspec import Struct


class Server(Struct, frozen=True, kw_only=True):
    """One kind of server. The defaults describe an unknown one, which gets plain Chat Completions."""

    name: str
    url: str | None = None
    url_variables: tuple[str, ...] = ()
    root: str = ""
    """The path that is added to an address which lacks it."""
    hosts: tuple[str, ...] = ()
    """The domains by which a `base_url` is known to be this server."""
    key_variables: tuple[str, ...] = ()
    """In the order in which the provider's SDK reads them."""
    token_variable: str | None = None
    """The one of `key_variables` that holds a bearer token, which never goes in `key_header`."""
    key_header: str = "authorization"
    needs_key: bool = False

    fields: Mapping[str, str | None] = {}
    """Request fields that it names differently, or refuses (None)."""
    media: tuple[str, ...] = ("image", "image_url", "pdf", "audio")
    """The attachments that it takes, as `attachments.form_of` names them."""
    reasoning: tuple[str, ...] = ()
    """The fields in which it takes its own reasoning back."""
    call_ids: str = r".+"
    """A pattern for the ids that it accepts for tool calls."""
    documents: Literal["file", "document_url"] = "file"
    """The type of the part that holds a PDF."""
    tool_schemas: Literal["full", "plain"] = "full"
    """With "plain", it understands no references and few keywords."""
    names_tools: bool = True
    """Whether `tool_choice` may name a tool. If not, that tool alone is offered, and required."""
    json_mode: bool = True
    """Whether it can be asked for JSON with no schema."""
    output: Literal["schema", "strict", "json"] = "schema"
    """How typed output is asked for. With "json" the server ensures only JSON, and the prompt gives the schema."""
    alternates: bool = False
    """Whether it may refuse a second system message, or one role twice in a row, as many chat templates do."""
    answers_results: bool = False
    """Whether it refuses a user's message directly after a tool's result."""
    calls_need_reasoning: bool = False
    """Whether it refuses a message with calls and no `reasoning_content`, even one that another model wrote."""
    unsigned_call: Mapping[str, object] | None = None
    """The `extra_content` that stands in for the signature on a call that another model made."""


COMPATIBLE = Server(name="openai", reasoning=("reasoning_content", "reasoning_details"))
ANTHROPIC = Server(
    name="anthropic",
    url="https://api.anthropic.com",
    url_variables=("ANTHROPIC_BASE_URL",),
    root="/v1",
    key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    token_variable="ANTHROPIC_AUTH_TOKEN",
    key_header="x-api-key",
    needs_key=True,
)
_TABLE = (
    Server(
        name="openai",
        url="https://api.openai.com/v1",
        url_variables=("OPENAI_BASE_URL",),
        hosts=("api.openai.com",),
        key_variables=("OPENAI_API_KEY",),
        needs_key=True,
        fields={"max_tokens": "max_completion_tokens"},
        media=("image", "image_url", "pdf", "pdf_file", "audio"),
        call_ids=r".{1,40}",
        output="strict",
    ),
    Server(
        name="azure",
        url_variables=("AZURE_OPENAI_ENDPOINT",),
        root="/openai/v1",
        hosts=("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
        key_variables=("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY"),
        token_variable="AZURE_OPENAI_AD_TOKEN",
        key_header="api-key",
        needs_key=True,
        fields={"max_tokens": "max_completion_tokens"},
        media=("image", "image_url", "audio"),
        call_ids=r".{1,40}",
        output="strict",
    ),
    Server(
        name="gemini",
        url="https://generativelanguage.googleapis.com/v1beta/openai",
        hosts=("generativelanguage.googleapis.com",),
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        needs_key=True,
        fields={"seed": None, "frequency_penalty": None},
        media=("image", "audio"),
        tool_schemas="plain",
        alternates=True,
        unsigned_call={"google": {"thought_signature": "skip_thought_signature_validator"}},
    ),
    Server(
        name="ollama",
        url="http://127.0.0.1:11434",
        url_variables=("OLLAMA_BASE_URL", "OLLAMA_HOST"),
        root="/v1",
        hosts=("ollama.com",),
        key_variables=("OLLAMA_API_KEY",),
        media=("image",),
        reasoning=("reasoning",),
        tool_schemas="plain",
    ),
    Server(
        name="vllm",
        url="http://127.0.0.1:8000",
        url_variables=("VLLM_BASE_URL",),
        root="/v1",
        key_variables=("VLLM_API_KEY",),
        media=("image", "image_url", "audio", "video", "video_url"),
        reasoning=("reasoning", "reasoning_content"),
        alternates=True,
    ),
    Server(
        name="llamacpp",
        url="http://127.0.0.1:8080",
        url_variables=("LLAMA_BASE_URL",),
        root="/v1",
        key_variables=("LLAMA_API_KEY",),
        media=("image", "image_url", "audio"),
        reasoning=("reasoning_content",),
        alternates=True,
    ),
    Server(
        name="openrouter",
        url="https://openrouter.ai/api/v1",
        hosts=("openrouter.ai",),
        key_variables=("OPENROUTER_API_KEY",),
        needs_key=True,
        media=("image", "image_url", "pdf", "pdf_url", "audio", "video", "video_url"),
        reasoning=("reasoning_details", "reasoning"),
    ),
    Server(
        name="deepseek",
        url="https://api.deepseek.com",
        hosts=("api.deepseek.com",),
        key_variables=("DEEPSEEK_API_KEY",),
        needs_key=True,
        media=("image", "image_url"),
        reasoning=("reasoning_content",),
        output="json",
        calls_need_reasoning=True,
    ),
    Server(
        name="mistral",
        url="https://api.mistral.ai/v1",
        hosts=("mistral.ai",),
        key_variables=("MISTRAL_API_KEY",),
        needs_key=True,
        fields={"seed": "random_seed", "stream_options": None},
        media=("image", "image_url", "pdf", "pdf_url"),
        documents="document_url",
        reasoning=("content",),
        call_ids=r"[A-Za-z0-9]{9}",
        alternates=True,
        answers_results=True,
    ),
    Server(
        name="groq",
        url="https://api.groq.com/openai/v1",
        hosts=("api.groq.com",),
        key_variables=("GROQ_API_KEY",),
        needs_key=True,
        fields={"max_tokens": "max_completion_tokens"},
        media=("image", "image_url"),
    ),
    Server(
        name="xai",
        url="https://api.x.ai/v1",
        hosts=("api.x.ai",),
        key_variables=("XAI_API_KEY",),
        needs_key=True,
        media=("image", "image_url"),
    ),
    Server(
        name="together",
        url="https://api.together.xyz/v1",
        hosts=("api.together.xyz", "api.together.ai"),
        key_variables=("TOGETHER_API_KEY",),
        needs_key=True,
        media=("image", "image_url"),
        reasoning=("reasoning", "reasoning_content"),
    ),
    Server(
        name="fireworks",
        url="https://api.fireworks.ai/inference/v1",
        hosts=("api.fireworks.ai",),
        key_variables=("FIREWORKS_API_KEY",),
        needs_key=True,
        media=("image", "image_url"),
        reasoning=("reasoning_content",),
    ),
    Server(
        name="cerebras",
        url="https://api.cerebras.ai/v1",
        hosts=("api.cerebras.ai",),
        key_variables=("CEREBRAS_API_KEY",),
        needs_key=True,
        fields={"max_tokens": "max_completion_tokens"},
        media=("image",),
        reasoning=("reasoning",),
    ),
    Server(
        name="lmstudio",
        url="http://127.0.0.1:1234",
        url_variables=("LM_STUDIO_API_BASE",),
        root="/v1",
        key_variables=("LM_STUDIO_API_KEY",),
        media=("image",),
        reasoning=("reasoning", "reasoning_content"),
        names_tools=False,
        json_mode=False,
        alternates=True,
    ),
)
SERVERS = {server.name: server for server in _TABLE}
OPENAI = SERVERS["openai"]
AZURE = SERVERS["azure"]


@lru_cache(maxsize=256)
def server_at(hostname: str) -> Server:
    """The server that a host name belongs to."""
    for server in _TABLE:
        for host in server.hosts:
            if hostname == host or hostname.endswith(f".{host}"):
                return server
    return COMPATIBLE
