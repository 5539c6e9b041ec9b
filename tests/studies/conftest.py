import pytest

import trainkit
from trainkit.studies.trials import local
from trainkit.studies.trials.process import work_on


@pytest.fixture
def in_process(monkeypatch):
    """Each trial's work is done here, since a process for each would take minutes."""

    class Done:
        returncode, stdin = 0, None

        def __init__(self, program, **_):
            try:
                work_on(program[-1])
            except trainkit.TrainkitError:
                self.returncode = 1

        def poll(self):
            return self.returncode

    monkeypatch.setattr(local, "Popen", Done)
