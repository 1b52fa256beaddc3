"""A model's tokenizer and chat template, read without transformers, which would load torch."""

import hashlib
import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import tokenizers

from paceline.data.replies import ReplyFinder
from paceline.data.template import ChatTemplate, plain_template
from paceline.spec.errors import UserError
from paceline.spec.source import ModelSource
from paceline.spec.text_files import read_json_object

_ADDED_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer:
    def __init__(self, model: ModelSource) -> None:
        self._name = model.name
        config = _optional_json(model.folder / "tokenizer_config.json")
        self.backend = _load_backend(model, config)
        self._added = {token.content for token in self.backend.get_added_tokens_decoder().values()}

        named = _optional_json(model.folder / "special_tokens_map.json") | config
        self._special = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in named.items()
            if key.endswith("_token") and isinstance(token, str | dict)
        }
        self.eos_id = self._eos_id(model)
        self._special["eos_token"] = self.backend.id_to_token(self.eos_id)
        self.start_ids = self._start_ids(config)
        """What the tokenizer puts before plain text: its BOS, or nothing."""

        self.templates = _load_templates(model.folder, config)
        self.has_template = bool(self.templates)
        self._finders: dict[str, ReplyFinder] = {}
        self._template = cache(partial(ChatTemplate, special_tokens=self._special))

    def fingerprints(self) -> dict[str, str]:
        """The first changes with anything that could change an id of plain text."""
        parts = {
            "tokenizer": [self.backend.to_str(), self.eos_id, self.start_ids],
            "chat template": [self._special, self.templates],
        }
        return {
            name: hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest()
            for name, each in parts.items()
        }

    def template_source(self, with_tools: bool = False) -> str:
        if with_tools and "tool_use" in self.templates:
            return self.templates["tool_use"]
        return self.templates.get("default") or plain_template(add_bos=bool(self.start_ids))

    def prompt(self, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> str:
        """The text after which the model answers this chat."""
        template = self._template(self.template_source(bool(tools)))
        return template.render(messages, tools, add_generation_prompt=True)

    def reply_finder(self, with_tools: bool) -> ReplyFinder:
        source = self.template_source(with_tools)
        if source not in self._finders:
            self._finders[source] = ReplyFinder(
                self._template(source),
                self._special["eos_token"],
                is_token=self._added.__contains__,
            )
        return self._finders[source]

    def _eos_id(self, model: ModelSource) -> int:
        found = self.backend.token_to_id(self._special.get("eos_token", ""))
        if found is None:
            found = model.config.get("eos_token_id")
            found = found[0] if isinstance(found, list) and found else found
        if not isinstance(found, int) or self.backend.id_to_token(found) is None:
            raise UserError(
                f"{self._name} names no end-of-text token. Set eos_token in tokenizer_config.json."
            )
        return found

    def _start_ids(self, config: dict[str, Any]) -> list[int]:
        if self.backend.post_processor is None:
            bos = self.backend.token_to_id(self._special.get("bos_token", ""))
            return [bos] if config.get("add_bos_token") and bos is not None else []
        encoding = self.backend.encode("a")
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0) if 0 in added else 0])


def _load_backend(model: ModelSource, config: dict[str, Any]) -> tokenizers.Tokenizer:
    path = model.folder / "tokenizer.json"
    if not path.is_file():
        raise UserError(
            f"{model.name} has no tokenizer.json. transformers can write one: "
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)."
        )
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing more specific
        raise UserError(f"{path} cannot be read: {error}") from None
    backend.no_padding()
    backend.no_truncation()
    # Some models list later additions only in tokenizer_config.json.
    listed = config.get("added_tokens_decoder") or {}
    for _, token in sorted(listed.items(), key=lambda item: int(item[0])):
        if backend.token_to_id(token["content"]) is None:
            options = {key: token[key] for key in _ADDED_TOKEN_OPTIONS if key in token}
            backend.add_tokens([tokenizers.AddedToken(token["content"], **options)])
    return backend


def _load_templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Templates by name. As in transformers, files come before `tokenizer_config.json`."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    given = (_optional_json(folder / "chat_template.json") | config).get("chat_template") or []
    if isinstance(given, str):
        return {"default": given}
    return {entry["name"]: entry["template"] for entry in given}


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}
