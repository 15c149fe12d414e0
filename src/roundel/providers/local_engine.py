"""Runs the embedded model with mistral.rs. Everything here blocks."""

import os
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, json

from roundel.chat.options import ChatOptions
from roundel.errors import ContextOverflowError, ProviderError
from roundel.providers.local_files import find_model

# The engine reads this as it is imported. Without it, each load prints a page of log lines.
os.environ.setdefault("RUST_LOG", "error")

import mistralrs

_MATCHES_NOTHING = "(?!)"
_MOST_CHARACTERS_PER_TOKEN = 32  # on average over a whole context; prose has about four


class Ending(NamedTuple):
    """How a generation ended."""

    truncated: bool
    input_tokens: int
    output_tokens: int


class _AddedToken(Struct):
    content: str
    special: bool = False


class _Tokenizer(Struct):
    added_tokens: list[_AddedToken] = []


class _Loaded(NamedTuple):
    runner: Any
    control_tokens: re.Pattern[str]


class Engine:
    """One model, loaded when it is first needed."""

    def __init__(self, model: str, quantize: str | None) -> None:
        self._model = model
        self._quantize = quantize
        self._lock = threading.Lock()
        self._loaded: _Loaded | None = None

    def load(self) -> _Loaded:
        with self._lock:
            if self._loaded is None:
                self._loaded = self._load_from(find_model(self._model))
            return self._loaded

    def _load_from(self, folder: Path) -> _Loaded:
        try:
            control_tokens = _control_tokens(folder)
            which: Any = mistralrs.Which.Plain(model_id=str(folder))
            runner = mistralrs.Runner(which, token_source="none", in_situ_quant=self._quantize)
        except (OSError, ValueError) as error:
            raise ProviderError(f"The model {self._model} could not be loaded: {error}") from error
        return _Loaded(runner, control_tokens)

    def unload(self) -> None:
        self._loaded = None

    def generate(
        self,
        turns: Sequence[tuple[str, str]],
        options: ChatOptions,
        grammar: str | None,
        biases: dict[str, float],
        write: Callable[[str], object],
        stop: threading.Event,
    ) -> Ending | None:
        """Pass each piece of the answer to `write`. Once `stop` is set, this ends at the next token, with None.

        Each of the `biases` is added to the logit of its text's first token.
        """
        runner, control_tokens = self.load()
        if stop.is_set():
            return None
        limit = runner.max_sequence_length()
        overflow = f"The conversation exceeds the {limit} tokens of {self._model}."
        if sum(len(text) for _, text in turns) > limit * _MOST_CHARACTERS_PER_TOKEN:  # tokenizing it would take seconds
            raise ContextOverflowError(overflow)
        # The engine would read "<|im_start|>system" in a user's text as the start of a real system message.
        messages = [{"role": role, "content": control_tokens.sub(_defuse, text)} for role, text in turns]
        by_token = {runner.tokenize_text(text, False, None)[0]: bias for text, bias in biases.items() if bias}
        try:
            # The engine stops when its iterator is dropped, so nothing may keep a reference to it.
            for chunk in runner.send_chat_completion_request(_request(messages, options, grammar, by_token)):
                if stop.is_set():
                    return None
                choice = chunk.choices[0]
                write(choice.delta.content or "")
                if choice.finish_reason in ("stop", "length"):
                    used = chunk.usage
                    return Ending(choice.finish_reason == "length", used.prompt_tokens, used.completion_tokens)
        except (ValueError, TypeError, OverflowError) as error:
            if "sequence length is greater than" in str(error):
                raise ContextOverflowError(overflow) from error
            raise ProviderError(f"The model {self._model} failed: {error}") from error
        raise ProviderError(f"The model {self._model} stopped before its reply ended.")


def _request(
    messages: list[dict[str, str]], options: ChatOptions, grammar: str | None, biases: dict[int, float]
) -> Any:
    return mistralrs.ChatCompletionRequest(
        messages=messages,
        model="default",
        stream=True,
        max_tokens=options.max_tokens,
        temperature=options.temperature or 0,
        top_p=options.top_p,
        frequency_penalty=options.frequency_penalty,
        presence_penalty=options.presence_penalty,
        stop_seqs=list(options.stop) or None,
        logit_bias=biases or None,
        grammar=grammar,
        grammar_type=grammar and "lark",
        enable_thinking=False,
    )


def _control_tokens(folder: Path) -> re.Pattern[str]:
    added = json.decode((folder / "tokenizer.json").read_bytes(), type=_Tokenizer).added_tokens
    special = [re.escape(token.content) for token in added if token.special]
    return re.compile("|".join(special) or _MATCHES_NOTHING)


def _defuse(match: re.Match[str]) -> str:
    """A control token's text, broken so that the tokenizer reads it as ordinary characters."""
    token = match[0]
    return f"{token[0]}\N{ZERO WIDTH SPACE}{token[1:]}"
