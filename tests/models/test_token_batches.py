"""Texts that share a row, or a pass, get the outputs and the gradients that they get alone."""

import pytest
import torch
import transformers

from trainkit.models.hf.text_encoders import TokenClassifier
from trainkit.models.hf.token_batches import _PACKS


@pytest.mark.parametrize("name", [*_PACKS, "albert"])
def test_a_batch_has_the_outputs_and_gradients_of_its_texts_alone(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(name, vocab_size=40, initializer_range=0.3, num_labels=3, **sizes)
    network = transformers.AutoModelForTokenClassification.from_config(config)
    model = TokenClassifier(network).eval()
    texts = [torch.randint(5, 40, (length,)) for length in (3, 30, 7, 2, 12, 5, 19, 4, 9)]
    inputs = torch.nn.utils.rnn.pad_sequence(texts, True, -1)
    together = model(inputs)[inputs >= 0]
    alone = torch.cat([network(input_ids=text[None]).logits[0] for text in texts])
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logits.sin().sum(), list(model.parameters())) for logits in (together, alone)]
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=1e-3)
