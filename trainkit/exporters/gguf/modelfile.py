"""Ollama's Modelfile. Ollama takes Go templates, so one is derived from what the chat template renders."""

import json
import re

from trainkit.base.errors import InputError
from trainkit.data.chat.chat_tokens import ChatPrompter
from trainkit.hub.stored import StoredModel

_MARK = "\0"


def modelfile(file: str, model: StoredModel) -> str:
    tokenizer, prompting = model.tokenizer, model.prompting
    lines = [f"FROM ./{file}", f"PARAMETER num_ctx {min(model.config.longest, 4096)}"]
    lines += [
        f"PARAMETER stop {json.dumps(tokenizer.decode([token]), ensure_ascii=False)}" for token in prompting.stop_tokens
    ]
    lines += [
        f"PARAMETER {key} {prompting.sampling[key]}"
        for key in ("temperature", "top_k", "top_p", "min_p")
        if key in prompting.sampling
    ]
    lines.append(f"PARAMETER repeat_penalty {prompting.sampling.get('repetition_penalty', 1)}")
    if not prompting.chat_template:
        lines.append('TEMPLATE "{{ .Prompt }}"')
    elif template := _go_template(ChatPrompter(tokenizer, prompting), tokenizer.decode(prompting.prefix)):
        lines.append(f'TEMPLATE """{template}"""')
    return "\n".join(lines) + "\n"


def _go_template(prompter: ChatPrompter, bos: str) -> str | None:
    """None if the template does more than put text around the messages. Ollama then chooses one by itself."""

    def between(*roles: str, for_reply: bool = True) -> list[str]:
        text = prompter.text([{"role": role, "content": _MARK} for role in roles], for_reply=for_reply)
        return text.removeprefix(bos).split(_MARK)

    try:
        opening, before_reply, after_reply, for_reply = between("user", "assistant", "user")
    except (InputError, ValueError):
        return None
    try:
        before_system, after_system, _ = between("system", "user")
    except (InputError, ValueError):  # it takes no system message, so that goes before the first question
        before_system, after_system = opening, "\n\n"
    if any(re.search(r'\{\{|"""', part) for part in (opening, before_reply, after_reply, for_reply, before_system)):
        return None
    return (
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}{{{{ else }}}}{opening}{{{{ end }}}}"
        '{{ range .Messages }}{{ if eq .Role "user" }}{{ .Content }}{{ else if eq .Role "assistant" }}'
        f"{before_reply}{{{{ .Content }}}}{after_reply}{{{{ end }}}}{{{{ end }}}}{for_reply}"
    )
