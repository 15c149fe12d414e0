"""Finds a model's files and runs them with mistral.rs. Everything here blocks."""

import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from msgspec import Struct, json

from roundel.chat.options import ChatOptions
from roundel.errors import ContextOverflowError, ProviderError, UsageError

# The engine reads this as it is imported. Without it, each load prints a page of log lines.
os.environ.setdefault("RUST_LOG", "error")

import mistralrs

_FILES = ["config.json", "generation_config.json", "tokenizer*", "chat_template.*", "model*.safetensors*"]
_SHARD = re.compile(r"-of-(\d+)\.safetensors$")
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


class Engine:
    """One model, loaded when it is first needed."""

    def __init__(self, model: str, quantize: str | None) -> None:
        self._model, self._quantize = model, quantize
        self._lock = threading.Lock()
        self._loaded: tuple[Any, re.Pattern[str]] | None = None

    def load(self) -> tuple[Any, re.Pattern[str]]:
        """The running model, and a pattern that finds its control tokens."""
        with self._lock:
            if self._loaded is None:
                folder = find_model(self._model)
                try:
                    control = _control_tokens(folder)
                    which: Any = mistralrs.Which.Plain(model_id=str(folder))
                    self._loaded = mistralrs.Runner(which, token_source="none", in_situ_quant=self._quantize), control
                except (OSError, ValueError) as error:
                    raise ProviderError(f"The model {self._model} could not be loaded: {error}") from error
            return self._loaded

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
        runner, control = self.load()
        if stop.is_set():
            return None
        limit = runner.max_sequence_length()
        overflow = f"The conversation exceeds the {limit} tokens of {self._model}."
        if sum(len(text) for _, text in turns) > limit * _MOST_CHARACTERS_PER_TOKEN:  # tokenizing it would take seconds
            raise ContextOverflowError(overflow)
        # The engine would read "<|im_start|>system" in a user's text as the start of a real system message.
        messages = [{"role": role, "content": control.sub(_defuse, text)} for role, text in turns]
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
    return re.compile("|".join(re.escape(token.content) for token in added if token.special) or "(?!)")


def _defuse(token: re.Match[str]) -> str:
    return f"{token[0][0]}\N{ZERO WIDTH SPACE}{token[0][1:]}"


def find_model(model: str) -> Path:
    """The folder that `model` is, or that holds the hub's model of that name. A download shows its progress."""
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if folder.is_absolute() or model.startswith("."):
            raise UsageError(f"There is no folder {model}.")
        folder = _download(model)
    if not _is_whole(folder):
        raise UsageError(
            f"{model} is not a model that Local can run: it needs config.json, tokenizer.json and all its safetensors."
        )
    return folder


def _download(name: str) -> Path:
    with suppress(OSError, ValueError):  # a model that is already here needs no network
        if _is_whole(folder := Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))):
            return folder
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:  # the hub's errors and its HTTP library's share no base
        reason = str(error).strip().partition("\n")[0]
        raise ProviderError(
            f"{name} is not a folder, and could not be downloaded from Hugging Face: {reason}"
        ) from error


def _is_whole(folder: Path) -> bool:
    """A download that was cut short can leave only some of a large model's shards."""
    weights = [file.name for file in folder.glob("*.safetensors")]
    totals = Counter(int(shard[1]) for name in weights if (shard := _SHARD.search(name)))
    described = (folder / "config.json").exists() and (folder / "tokenizer.json").exists()
    return described and bool(weights) and all(found >= total for total, found in totals.items())
