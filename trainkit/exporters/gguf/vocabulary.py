"""A tokenizer.json as one of the tokenizers that llama.cpp has."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from trainkit.base.errors import InputError
from trainkit.data.text.tokenizer import Tokenizer, byte_spelling
from trainkit.hub.stored import StoredModel

Json = dict[str, Any]


def add_vocabulary(writer: gguf.GGUFWriter, model: StoredModel) -> None:
    tokenizer, prompting = model.tokenizer, model.prompting
    spec, added = json.loads(tokenizer.definition), tokenizer.backend.get_added_tokens_decoder()
    known = [tokenizer.backend.id_to_token(number) for number in range(model.shapes["vocab_size"])]
    tokens = [token or f"[PAD{number}]" for number, token in enumerate(known)]
    types = [TokenType.NORMAL if token else TokenType.UNUSED for token in known]
    for number, own in added.items():
        types[number] = TokenType.CONTROL if own.special else TokenType.USER_DEFINED
    if spec["model"]["type"] != "BPE":
        raise InputError(f"llama.cpp needs a BPE, char or byte tokenizer, and this one is {spec['model']['type']}.")
    merges = [one.split(" ") if isinstance(one, str) else one for one in spec["model"]["merges"]]
    if not merges:
        _add_characters(writer, tokenizer, tokens, types)
    elif spec["model"].get("byte_fallback"):
        _add_sentencepiece(writer, spec, merges, tokens, types)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer(spec))
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id([*prompting.prefix, prompting.start_token][0])
    writer.add_add_bos_token(bool(prompting.prefix))
    stops = prompting.stop_tokens or ([] if tokenizer.end_of_text is None else [tokenizer.end_of_text])
    template_end = tokenizer.backend.token_to_id(prompting.special_tokens.get("eos_token", ""))
    ends = sorted(stops, key=lambda token: token != template_end)  # llama.cpp gives the first to the chat template
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(token)
    if prompting.chat_template:
        writer.add_chat_template(prompting.chat_template)


def _add_characters(writer: gguf.GGUFWriter, tokenizer: Tokenizer, tokens: list[str], types: list[TokenType]) -> None:
    """Chars or bytes as a byte-level BPE, which is all that Ollama before 0.30 reads for a model with QK-norm.

    A character of two bytes is one merge. A longer one would need a token for its start, so it is matched as it is.
    """
    spelling = {byte: letter for letter, byte in byte_spelling().items()}
    merges = ["▁ ▁"]  # the list may not be empty, and no byte is spelt so
    for number in [number for number, kind in enumerate(types) if kind == TokenType.NORMAL]:
        letters = [spelling[byte] for byte in tokenizer.token_bytes(number)]
        if len(letters) > 2:
            types[number] = TokenType.USER_DEFINED
            continue
        tokens[number] = "".join(letters)
        if len(letters) == 2:
            merges.append(" ".join(letters))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_merges(merges)


def _pre_tokenizer(spec: Json) -> str:
    """llama.cpp has a name for each way of splitting text into words."""
    top = spec["pre_tokenizer"] or {}
    steps = top.get("pretokenizers", [top])
    kinds = [step.get("type") for step in steps]
    if kinds[-1] == "ByteLevel" and not steps[-1]["add_prefix_space"]:
        if kinds == ["ByteLevel"] or (kinds == ["Digits", "ByteLevel"] and steps[0]["individual_digits"]):
            return "gpt-2" if len(kinds) == 1 else "smollm"
        pattern = steps[0].get("pattern", {}).get("Regex", "")
        digits = re.search(r"\|\\p\{N\}(\{1,3\})?\|", pattern)
        if kinds == ["Split", "ByteLevel"] and pattern.startswith("(?i:'s") and digits:
            return "llama-bpe" if digits[1] else "qwen2"
    raise InputError(
        "This tokenizer splits words otherwise than GPT-2, SmolLM, Llama 3 or Qwen do, so it cannot be exported."
    )


def _add_sentencepiece(
    writer: gguf.GGUFWriter, spec: Json, merges: list[list[str]], tokens: list[str], types: list[TokenType]
) -> None:
    """It merges the pair whose result has the highest score, so the scores follow the order of the merges."""
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    steps = json.dumps([spec["normalizer"], spec["pre_tokenizer"]])
    writer.add_add_space_prefix(bool(re.search('"Prepend"|"prepend_scheme": "(first|always)"', steps)))
    for number, token in enumerate(tokens):
        types[number] = TokenType.BYTE if re.fullmatch("<0x[0-9A-F]{2}>", token) else types[number]
