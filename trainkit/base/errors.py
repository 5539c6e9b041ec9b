"""The errors that users see as a message and not as a traceback."""

import difflib
import errno
from collections.abc import Iterable

from trainkit.base.console import escape_controls


class TrainkitError(Exception):
    """A valid request failed. The message gives the cause and what to do."""

    exit_status = 1


class InputError(TrainkitError, ValueError):
    """A config, a file or an argument was refused."""

    exit_status = 2


_ADVICE = {
    errno.ENOSPC: "Free some disk space and try again.",
    errno.EDQUOT: "Free some of your disk quota and try again.",
    errno.EFBIG: "Raise the file-size limit (ulimit -f) and try again.",
    errno.EROFS: "Choose a folder that can be written.",
    errno.EACCES: "Check its permissions.",
}


def explain(error: BaseException) -> str:
    """One plain message for any exception."""
    if isinstance(error, TrainkitError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}. {_ADVICE.get(error.errno or 0, '')}".strip()
    return f"{type(error).__name__}: {error}"


def suggestion(word: str, choices: Iterable[str], question: str = "Did you mean") -> str:
    """A sentence that names the nearest choice, or "" when none is near."""
    if len(word) > 1000:  # no slip of the pen, and slow to compare
        return ""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" {question} {escape_controls(by_lower_case[nearest[0]])}?" if nearest else ""


def first_line(error: BaseException) -> str:
    """Of a library's message, for use inside one of ours."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]
