import pytest

import trainkit
from tests.helpers import copy_examples


@pytest.mark.parametrize("kind", ["part", "task"])
def test_a_run_with_the_users_code_is_served(tiny, pretrained, head, kind):
    copy_examples("my_mlp.py", "my_language_task.*")
    if kind == "part":
        run = trainkit.train(tiny, ["model.mlp=my_mlp.py:Experts"])
    else:
        run = trainkit.train("my_language_task.yaml", [f"model.pretrained={pretrained('llama')}", "train.steps=2"])
    expected = trainkit.load(run).sample("the cat", 8, temperature=0)
    assert head(run.run_dir).text("the cat", max_tokens=8, temperature=0) == expected
