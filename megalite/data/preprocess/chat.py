"""Conversations as tokens, by a Hugging Face chat template, with a loss mask on the assistant's turns.

The ids and the mask are those of `apply_chat_template(..., return_assistant_tokens_mask=True)`. That needs a template
that marks the assistant's text with `{% generation %}`. With any other, a turn is what the template adds for it after
the generation prompt.
"""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers

from megalite.data.tokenizer.base import Tokenizer, error_summary
from megalite.data.tokenizer.huggingface import TOKEN_ROLES, read_tokenizer_config, token_content
from megalite.errors import UserError

Message = dict[str, Any]

_PROMPT_ROLES = {"system", "developer", "user", "tool"}
_GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template_path: str | None) -> None:
        try:
            from transformers import PreTrainedTokenizerFast
        except ImportError:
            raise UserError("--chat needs transformers: pip install 'megalite[transformers]'") from None
        backend = getattr(tokenizer.backend, "backend_tokenizer", tokenizer.backend)
        if not isinstance(backend, tokenizers.Tokenizer):
            raise UserError(f"--chat needs a tokenizer.json, for HuggingFaceTokenizer, and {tokenizer.name} is none")
        settings = read_tokenizer_config(tokenizer.folder) if tokenizer.folder else {}
        special_tokens = {role: token_content(settings[role]) for role in TOKEN_ROLES if settings.get(role)}
        if tokenizer.end_id is not None:
            special_tokens.setdefault("eos_token", str(backend.id_to_token(tokenizer.end_id)))
        self._backend = backend
        self._renderer = PreTrainedTokenizerFast(tokenizer_object=backend, **special_tokens)
        self._renderer.chat_template = _find_template(tokenizer, settings, template_path)

    def __call__(self, messages: list[Message], tools: Any) -> tuple[list[int], list[int]]:
        """Return the ids, and for each a 1 if the assistant produces it."""
        if not messages:
            return [], []
        if _GENERATION_TAG.search(self._renderer.get_chat_template(tools=tools)):
            encoded = self._apply(messages, tools, return_dict=True, return_assistant_tokens_mask=True)
            return encoded["input_ids"], encoded["assistant_masks"]

        text = self._apply(messages, tools, tokenize=False)
        is_assistants = bytearray(len(text))  # for each character
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                start, stop = self._span_of_turn(messages, number, tools, text)
                is_assistants[start:stop] = b"\1" * (stop - start)
        encoding = self._backend.encode(text, add_special_tokens=False)
        # A token of white space alone may have had its offsets trimmed to nothing, at its end.
        spans = (is_assistants[min(start, stop - 1) : stop] for start, stop in encoding.offsets)
        return encoding.ids, [int(any(span)) for span in spans]

    def _span_of_turn(self, messages: list[Message], number: int, tools: Any, text: str) -> tuple[int, int]:
        if number == 0:
            raise UserError("the conversation begins with the assistant, so the template has no prompt to mask")
        prompt = self._apply(messages[:number], tools, tokenize=False, add_generation_prompt=True)
        with_turn = self._apply(messages[: number + 1], tools, tokenize=False)
        if not (with_turn.startswith(prompt) and text.startswith(with_turn)):
            raise UserError(
                f"the chat template writes message {number + 1} otherwise when more follows, so its span is unknown; "
                "give a --chat-template that has {% generation %} and {% endgeneration %} around the assistant's text"
            )
        return len(prompt), len(with_turn)

    def _apply(self, messages: list[Message], tools: Any, **options: bool) -> Any:
        try:
            return self._renderer.apply_chat_template(messages, tools=tools, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"the chat template fails: {error_summary(error)}") from None


def _find_template(tokenizer: Tokenizer, settings: dict[str, Any], path: str | None) -> str | dict[str, str]:
    stored = tokenizer.folder / "chat_template.jinja" if tokenizer.folder else None
    file = Path(path) if path else stored
    if file and (path or file.is_file()):
        try:
            return file.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise UserError(f"the chat template {file}: {getattr(error, 'strerror', error)}") from None
    template = settings.get("chat_template")
    if not template:
        raise UserError(f"the tokenizer {tokenizer.name} has no chat template; give a Jinja file as --chat-template")
    return {each["name"]: each["template"] for each in template} if isinstance(template, list) else template


def conversation_of(record: dict[str, Any], key: str) -> tuple[list[Message], Any]:
    """Return a record's messages and its tools, checked."""
    messages = record[key]
    has_roles = isinstance(messages, list) and all(isinstance(each, dict) and "role" in each for each in messages)
    if not (has_roles and all(isinstance(each["role"], str) for each in messages)):
        raise UserError(f'{key!r} must be a list of messages, such as {{"role": "user", "content": "Hi"}}')
    # In Parquet, a message has the fields of all the others too, as nulls.
    messages = [{name: value for name, value in each.items() if value is not None} for each in messages]
    for number, message in enumerate(messages, 1):
        if "content" not in message and "tool_calls" not in message:
            raise UserError(f"message {number} has no content")
        if not isinstance(message.setdefault("content", ""), str):  # a template would write a list's Python form
            raise UserError(f"the content of message {number} must be a string")
    roles = {message["role"] for message in messages}
    if "assistant" not in roles and roles - _PROMPT_ROLES:
        raise UserError(f"it has the roles {', '.join(sorted(roles))}, but only 'assistant' has a loss")
    tools = record.get("tools") or None
    try:
        json.dumps([messages, tools], ensure_ascii=False, default=str).encode()
        return messages, json.loads(tools) if isinstance(tools, str) else tools
    except UnicodeEncodeError:
        raise UserError(f"{key!r} holds a lone surrogate, which is no character") from None
    except ValueError:
        raise UserError("'tools' must be a list, or a string of its JSON") from None
