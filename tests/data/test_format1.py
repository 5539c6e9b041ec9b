"""A model of format 1 goes on with the tokens that it had then. A new run that starts from it gets today's."""

import json
from pathlib import Path

import pytest

from tests.helpers import prose
from trainkit.config.load import load_config
from trainkit.data.chat.template import PLAIN
from trainkit.data.datasets import gather_all, read_dataset, stored_prompting
from trainkit.data.text.tokenizer import byte_definition

END = 256


def assets_of(schema):
    prompting = {
        "schema": schema,
        "start_token": END,
        "stop_tokens": [END],
        "prefix": [1],
        "special_tokens": {"eos_token": "<|endoftext|>"},
        "chat_template": PLAIN,
    }
    return {"tokenizer.json": byte_definition().encode(), "prompting.json": json.dumps(prompting).encode()}


def dataset(kind, path, schema, is_new):
    data = {"kind": kind, "path": path, "val_path": path, "tokenizer": "byte"}
    config = load_config({"data": data, "model": {"context": 64}})
    return read_dataset(config, gather_all(config.data), assets_of(schema), is_new)


@pytest.mark.parametrize(("schema", "is_new", "prefix"), [(1, False, []), (1, True, [1]), (2, False, [1])])
def test_only_its_own_text_goes_without_the_prefix(schema, is_new, prefix):
    Path("a.txt").write_text("x" + prose(), "utf-8")
    data = dataset("text", "a.txt", schema, is_new)
    assert next(data.corpus.train.tokens.pieces())[: len(prefix) + 1].tolist() == [*prefix, ord("x")]
    assert stored_prompting({"prompting.json": data.prompting.to_bytes()}).text_prefix == prefix


def test_its_conversations_never_share_cached_tokens_with_a_new_runs():
    replies = [{"content": "yes"}, {"content": ""}, {"content": "no", "weight": 0}]
    records = [{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant"} | reply]} for reply in replies]
    Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    for schema, is_new, examples in [(1, False, 3), (1, True, 1), (2, False, 1), (1, False, 3)]:
        assert len(dataset("chat", "a.jsonl", schema, is_new).train) == examples
