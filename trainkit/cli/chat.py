"""`trainkit chat`: a conversation in the terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from trainkit.base import units
from trainkit.base.console import say
from trainkit.base.errors import InputError
from trainkit.cli import output
from trainkit.cli.options import Checkpoint, Device, ModelName, Runs, TrustCode

if TYPE_CHECKING:
    from trainkit.inference.sampling import Sampling
    from trainkit.tasks.language.model import LanguageModel

Messages = list[dict[str, str]]

_HELP = "Enter sends; end a line with \\ to go on. Ctrl-C stops a reply. /new starts again, and /exit or Ctrl-D ends."


def chat(
    run: ModelName = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most tokens in a reply.")] = 400,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy decoding. Default: the model's own, or else 0.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K most likely tokens.")] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Sample from the most likely tokens whose probabilities add up to P."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="S", help="The same seed gives the same conversation.")] = 0,
    checkpoint: Checkpoint = "default",
    device: Device = "auto",
    trust_code: TrustCode = False,
    runs: Runs = None,
) -> None:
    """Talk to a chat model. From a pipe, each line is a message."""
    from trainkit.experiment.reopen import check_applies, open_if_run

    folder = open_if_run(run, runs, trust_code, "chat")

    from trainkit.experiment.load import load
    from trainkit.inference.sampling import model_sampling

    model = load(folder.path if folder else run, checkpoint, device=device, trust_code=trust_code)
    check_applies("chat", model.config.task_kind, model.name)
    if model.prompting.chat_template is None:
        raise InputError(f"{model.name} has no chat template: it only continues text. Use `trainkit sample`.")
    given: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    own = model_sampling(model.prompting.sampling, temperature=0.0)
    sampling = replace(own, **{name: value for name, value in given.items() if value is not None})
    model.generator.take_weights()
    _converse(model, [{"role": "system", "content": system}] if system else [], tokens, sampling)


def _converse(model: "LanguageModel", opening: Messages, tokens: int, sampling: "Sampling") -> None:
    is_terminal = sys.stdin.isatty()
    history = Messages()
    if is_terminal:
        with suppress(ImportError):  # Windows has none, and edits lines by itself
            import readline  # noqa: F401
        say(f"{model.name}. {_HELP}")
    for turn, text in enumerate(_messages(is_terminal)):
        if text.strip() in ("/exit", "/quit"):
            return
        if text.strip() == "/new":
            history = []
            continue
        try:
            history, ids = _fitting(model, opening, [*history, {"role": "user", "content": text}], tokens)
        except InputError as error:
            if not is_terminal:
                raise
            say(f"error: {error}")
            continue
        reply = ""
        room = model.config.model.longest - len(ids)
        with suppress(*[KeyboardInterrupt] if is_terminal else []):
            for piece in model.stream(ids, min(tokens, room), replace(sampling, seed=sampling.seed + turn)):
                shown = piece if reply else piece.lstrip()
                output.print_text(shown)
                reply += shown
        print("\n" if is_terminal else "", flush=True)
        history.append({"role": "assistant", "content": reply})


def _messages(is_terminal: bool) -> Iterator[str]:
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_terminal else "").lstrip("\ufeff").removesuffix("\r")
        except EOFError:
            yield from ["\n".join(lines)] if lines else []
            return print(end="\n" if is_terminal else "")
        except UnicodeDecodeError:
            raise InputError(f"The input is not {sys.stdin.encoding} text. Save it as UTF-8.") from None
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            text = "\n".join(lines)
            lines = []
            if text.strip():
                yield text


def _fitting(model: "LanguageModel", opening: Messages, history: Messages, tokens: int) -> tuple[Messages, list[int]]:
    """The latest turns that leave room for a reply, and their prompt."""
    longest = model.config.model.longest
    for start in range(0, len(history), 2):
        ids = model.chat_ids([*opening, *history[start:]])
        if len(ids) + min(tokens, longest // 4) <= longest:
            break
    if len(ids) >= longest:
        raise InputError(f"The message makes {len(ids):,} tokens, and the model takes {longest:,}. Shorten it.")
    if start:
        say(f"note   The model takes {longest:,} tokens. Leaving out the first {units.plural(start // 2, 'turn')}.")
    return history[start:], ids
