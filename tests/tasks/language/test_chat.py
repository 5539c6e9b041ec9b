import json
from pathlib import Path

import pytest
import torch

import trainkit
from tests.pretrained import TEMPLATE, greedy, oracle, write_chats
from trainkit.config.load import load_config
from trainkit.data.chat.template import ChatTemplate
from trainkit.experiment.build import new_experiment

TWO_TURNS = [
    ("system", "Be brief."),
    ("user", "the cat"),
    ("assistant", "sat"),
    ("user", "and"),
    ("assistant", "slept"),
]
MESSAGES = [{"role": role, "content": text} for role, text in TWO_TURNS]


def chatting(base=None, **data):
    model = {"pretrained": str(base)} if base else {"layers": 1, "width": 32, "context": 96}
    return {"data": {"kind": "chat", "path": "chats.jsonl", **data}, "model": model, "train": {"steps": 4, "batch": 4}}


def taught(base, line, *overrides, **data):
    """For each example of one conversation: its whole text, and that of its targets."""
    Path("chats.jsonl").write_text((line if isinstance(line, str) else json.dumps({"messages": line})) + "\n")
    task = new_experiment(load_config(chatting(base, val_path="chats.jsonl", **data), overrides)).task
    batches = [task.val_batch([index]) for index in range(task.val_size)]
    return [[task.tokenizer.decode(part[part >= 0].tolist()) for part in batch[:2]] for batch in batches]


def test_only_the_assistants_tokens_are_targets(pretrained):
    [(text, targets)] = taught(base := pretrained("llama"), MESSAGES)
    assert targets == "sat</s>slept</s>"
    assert f"{text}</s>\n" == oracle(base)[1].apply_chat_template(MESSAGES, tokenize=False)


def test_the_loss_is_transformers_on_those_tokens(pretrained, cli):
    model, tokenizer = oracle(base := pretrained("qwen3"))
    Path("one.jsonl").write_text(json.dumps({"messages": MESSAGES[:3]}))
    asked = tokenizer.apply_chat_template(MESSAGES[:2], add_generation_prompt=True)["input_ids"]
    reply = tokenizer("sat</s>").input_ids
    loss = model(torch.tensor([asked + reply]), labels=torch.tensor([[-100] * len(asked) + reply])).loss
    assert cli("eval", base, "--data", "one.jsonl", "--json").json["val_loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(pretrained):
    Path("own.jinja").write_text(
        TEMPLATE.replace("{{ m.content", "{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.content")
    )
    first, second = taught(pretrained("llama"), MESSAGES, chat_template="own.jinja")
    assert (first[1], second[1]) == ("hm sat</s>", "hm slept</s>")
    assert "hm sat" not in second[0]


def test_a_model_with_no_template_gets_a_plain_one_and_learns_to_reply_and_stop(cli):
    write_chats(Path("chats.jsonl"))
    run = trainkit.train(chatting(), ["train.steps=120", "optim.lr=1e-2"]).run_dir
    assert cli("sample", "--chat", "--prompt", "the cat 3", "--temperature", 0).out == " sat on a mat\n"
    cli("export", "--out", "out")
    assert greedy(*oracle("out"), [{"role": "user", "content": "the cat 3"}], 40) == " sat on a mat"
    assert json.loads((run / "predictions/step_120.json").read_text())["outputs"][0] == " sat on a mat"


def test_a_blank_template_is_none(pretrained, cli):
    ((base := pretrained("llama")) / "chat_template.jinja").write_text("\n")
    assert "has no chat template" in cli("sample", base, "--chat", "--prompt", "the cat", status=2).err
    with pytest.raises(trainkit.InputError, match=r"chat_template\.jinja is empty"):
        taught(base, MESSAGES, chat_template=str(base / "chat_template.jinja"))


def test_copies_of_a_conversation_stay_in_one_split(pretrained):
    Path("chats.jsonl").write_text(write_chats(Path("chats.jsonl")).read_text() * 3)
    task = new_experiment(load_config(chatting(pretrained("llama"), val_fraction=0.25))).task
    sides = [{side.example(n)[0].tobytes() for n in range(len(side))} for side in (task.train, task.val)]
    assert (task.train_size, task.val_size, sides[0] & sides[1]) == (27, 9, set())


def test_a_long_conversation_is_cut_with_a_note_or_refused(pretrained, capsys):
    base = pretrained("llama")
    assert taught(base, MESSAGES, "model.context=60")[0][1] == "sat</s>"
    assert "Cutting 1 conversation" in capsys.readouterr().err
    with pytest.raises(trainkit.InputError, match=r"no conversation to train on.*prompt longer than model.context"):
        taught(base, MESSAGES, "model.context=8")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"message": []}', "Is it message"),
        ('{"messages": "hello"}', "list of objects"),
        ([{"role": "users", "content": "a"}], "Did you mean user"),
        ([{"role": "user", "content": 7}], "not a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "not text"),
        ("[1, 2", "not valid JSON"),
    ],
)
def test_a_bad_line_is_named(line, said):
    with pytest.raises(trainkit.InputError, match=f"chats.jsonl:1.*{said}"):
        taught(None, line)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ messages.append(1) }}",
        "{% include 'chats.jsonl' %}",
        "{{ 'a' * 10 ** 10 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% for c in r %}{% endfor %}{% endfor %}{% endfor %}",
        "{% set s = namespace(t='a') %}{% for _ in range(60) %}{% set s.t = s.t ~ s.t %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{{ raise_exception('no') }}",
        "{% for %}",
    ],
)
def test_a_template_cannot_leave_its_sandbox_or_run_for_ever(source):
    with pytest.raises(trainkit.InputError, match="chat template"):
        ChatTemplate(source, {}).render(MESSAGES, for_reply=False)


def test_jinja_is_set_up_as_in_transformers(pretrained):
    source = """{% set ns = namespace(n=0) %}
      {% for m in messages[::-1] if m.role != 'system' %}
        {% if loop.index > 3 %}{% break %}{% endif %}{% set ns.n = ns.n + 1 %}
        {% generation %}{{ loop.revindex ~ '/' ~ loop.length }}
        {{ {'z': 'é<', 'a': m.content} | tojson }}{% endgeneration %}
      {% endfor %}{{ ns.n * 2 }}{{ eos_token + '-' * 3 }}{{ tools is none }}"""
    expected = oracle(pretrained("llama"))[1].apply_chat_template(MESSAGES, chat_template=source, tokenize=False)
    assert ChatTemplate(source, {"eos_token": "</s>"}).render(MESSAGES, for_reply=False) == expected
