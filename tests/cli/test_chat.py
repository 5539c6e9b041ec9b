import os
import sys

import pytest

from tests.pretrained import greedy, oracle


def test_each_line_of_a_pipe_is_a_turn_of_one_conversation(pretrained, cli):
    peer = oracle(base := pretrained("qwen3"))
    history = [{"role": "system", "content": "Be brief."}]
    replies = []
    for text in ("the cat", "and\nthen"):
        history.append({"role": "user", "content": text})
        replies.append(greedy(*peer, history, 6).lstrip())
        history.append({"role": "assistant", "content": replies[-1]})
    typed = "the cat\r\n\nand\\\nthen\n/new\nthe cat\n/exit\nnever read\n"
    printed = cli("chat", base, "--system", "Be brief.", "--tokens", 6, stdin=typed).out
    assert printed == "".join(f"{reply}\n" for reply in [*replies, replies[0]])


def test_old_turns_are_left_out_with_a_note_and_too_long_a_message_is_refused(pretrained, cli):
    base = pretrained("llama")
    assert "Leaving out the first" in cli("chat", base, "--tokens", 4, stdin="the cat sat\n" * 5).err
    assert "Shorten it" in cli("chat", base, stdin="cat " * 200, status=2).err
    assert "Use `trainkit sample`" in cli("chat", pretrained("gpt2"), status=2).err


@pytest.mark.skipif(sys.platform == "win32", reason="it has no pseudo-terminals")
def test_in_a_terminal_it_prompts_and_goes_on_after_a_refusal(pretrained, spawn):
    keyboard, terminal = os.openpty()
    process = spawn("chat", pretrained("llama"), "--tokens", 4, stdin=terminal)
    os.write(keyboard, b"cat " * 200 + b"\nthe cat\n\x04")
    out, err = process.communicate(timeout=120)
    assert (process.returncode, (out + err).count(">>> "), "Shorten it" in err) == (0, 3, True)
    os.close(keyboard)
    os.close(terminal)
