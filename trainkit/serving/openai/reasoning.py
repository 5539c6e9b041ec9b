"""Separating a model's thinking from its answer, as the text arrives."""

from trainkit.inference.reply import StopStrings

OPENING = "<think>"
CLOSING = "</think>"


def ends_in_thinking(prompt: str) -> bool:
    """Some chat templates write the opening tag for the model."""
    return prompt.rstrip().endswith(OPENING)


class ReasoningParser:
    """Thinking counts only at the start of a reply. The space around it belongs to neither part."""

    def __init__(self, is_thinking: bool) -> None:
        self._start: str | None = None if is_thinking else ""  # held until it is known whether it is the opening tag
        self._is_thinking = is_thinking
        self._held = ""  # of the thinking: trailing space, and what may begin the closing tag
        self._strips = is_thinking

    def add(self, text: str) -> tuple[str, str]:
        """The new thinking, and the new text of the answer."""
        if self._start is not None:
            text = self._start + text
            if OPENING.startswith(text.lstrip()):
                self._start = text
                return "", ""
            self._start = None
            if text.lstrip().startswith(OPENING):
                text = text.lstrip().removeprefix(OPENING)
                self._is_thinking = self._strips = True
        if not self._is_thinking:
            return "", self._stripped(text)
        thinking, closing, answer = (self._held + self._stripped(text)).partition(CLOSING)
        if closing:
            self._held = ""
            self._is_thinking = False
            self._strips = True
            return thinking.rstrip(), self._stripped(answer)
        passed = StopStrings([CLOSING]).add(thinking).rstrip()
        self._held = thinking[len(passed) :]
        return passed, ""

    def finish(self) -> tuple[str, str]:
        start = self._start or ""
        return self._held.rstrip(), "" if start.strip() == OPENING else start

    def _stripped(self, text: str) -> str:
        if self._strips:
            text = text.lstrip()
            self._strips = not text
        return text
