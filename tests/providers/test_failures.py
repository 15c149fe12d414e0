"""Each way that a provider fails has its own error, in the words that providers use."""

import pytest

from roundel import Media, Message, errors
from roundel.errors import ProviderError
from tests.providers.upstream import Chat, Reply, sse, upstream

PICTURE = Message("user", [Media("image", "image/png", "UE5H")])


def saying(message, status=400, **fields):
    return Reply({"error": {"message": message, **fields}}, status, {"retry-after-ms": "1"})


async def failure(reply, messages="Hi", **settings):
    """The error that a reply causes, and how many requests were made."""
    async with upstream(reply, reply) as server:
        with pytest.raises(ProviderError) as raised:
            await server.client(Chat, **settings).complete(messages)
    return raised.value, len(server.bodies)


@pytest.mark.parametrize(
    "message",
    [
        "Input is too long for requested model.",  # Bedrock
        "Too many input tokens. Max input tokens: 8192, request input token count: 9000",  # Bedrock
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",  # xAI
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",  # Together
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8193.",  # Together, TGI
        "The maximum input length is 8192 tokens.",  # this and the next: litellm's exception_mapping_utils.py
        "The request is over the model's maximum context limit.",
        "The number of tokens to keep from the initial prompt is greater than the context length.",  # LM Studio
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",  # Gemini
        "prompt too long; exceeded max context length by 12 tokens",  # Ollama
        "input length and `max_tokens` exceed context limit: 199000 + 16000 > 200000",  # Anthropic
        "Please reduce the length of the messages or completion.",  # Groq, Cerebras
    ],
)
async def test_overflow_is_known_in_each_providers_words(message):
    error, _ = await failure(saying(message))
    assert type(error) is errors.ContextOverflowError


@pytest.mark.parametrize(
    ("reply", "code", "requests"),
    [
        (saying("Incorrect API key provided.", 401), "provider_auth", 1),
        (saying("API key not valid. Please pass a valid API key."), "provider_auth", 1),
        (saying("Not for this project.", 403), "provider_auth", 1),
        (saying("You exceeded your current quota.", 429, code="insufficient_quota"), "provider_quota", 1),
        (saying("Your credit balance is too low to access the Anthropic API."), "provider_quota", 1),
        (saying("Limit reached.", 429, details={"error_code": "enforced_spend_limit_reached"}), "provider_quota", 1),
        (saying("Pay first.", 402), "provider_quota", 1),
        (Reply(sse({"error": {"message": "No more.", "code": "insufficient_quota"}})), "provider_quota", 1),
        (saying("You exceeded your current quota.", 429, code=429), "provider_rate_limit", 2),
        (saying("Too many input tokens, please wait before trying again.", 429), "provider_rate_limit", 2),
        (saying("Too slow.", 504), "provider_timeout", 2),
        (saying("Request exceeds the maximum allowed number of bytes.", 413), "context_overflow", 1),
        (saying("Could not process image"), "provider_error", 1),
        (saying("Oops.", 500), "provider_error", 2),
    ],
)
async def test_a_failure_has_its_own_code_and_is_retried_only_if_it_may_pass(reply, code, requests):
    error, made = await failure(reply, max_retries=1)
    assert (error.code, made) == (code, requests)


async def test_silence_is_a_time_out():
    error, _ = await failure(Reply(then="hang"), idle_timeout=0.05)
    assert type(error) is errors.ProviderTimeoutError


@pytest.mark.parametrize(
    "reply",
    [
        saying("Could not process image"),
        saying("messages.0.content.0.image.source.base64: image exceeds 5 MB maximum"),
        saying("The image data you provided does not represent a valid image."),
        saying("Error while downloading https://example.com/cat.png.", code="invalid_image_url"),
        saying("Failed to load image or audio file", 500),
        saying("Request exceeds the maximum allowed number of bytes.", 413),
    ],
)
async def test_a_refused_attachment_is_named_as_one_and_is_not_sent_again(reply):
    error, made = await failure(reply, PICTURE, max_retries=1)
    assert (type(error), made) == (errors.AttachmentRefusedError, 1)
