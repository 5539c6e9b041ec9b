"""Downloads from a stand-in for the Hub, on loopback."""

import os

import pytest

from tests.helpers import run_process


@pytest.mark.lengthy
def test_a_download_that_breaks_off_gives_a_message_and_the_next_one_works(pretrained, hub):
    hub.add("models", "someone/tiny", pretrained("llama"))
    environment = os.environ | hub.environment
    hub.cut = "model.safetensors"
    broken = run_process("sample", "someone/tiny", "--tokens", 3, env=environment)
    assert broken.returncode == 1 and "broke off" in broken.stderr and "Traceback" not in broken.stderr
    hub.cut = None
    assert run_process("sample", "someone/tiny", "--tokens", 3, env=environment).returncode == 0
