"""What can be known of a GPU without one: which operators a task reaches."""

import re
from typing import get_args

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import trainkit
from tests.every_task import TASKS, case
from trainkit.config.data import DataConfig
from trainkit.config.objectives import OBJECTIVES
from trainkit.config.schema import task_kind_of
from trainkit.models.ensemble import NumberEmbedding
from trainkit.models.hf.resizing import deterministic_resizing
from trainkit.models.tabular import embed_ngrams
from trainkit.runs.folder import RunFolder

# By its name in the documentation of `torch.use_deterministic_algorithms`: the operators that raise on CUDA.
RAISING = {
    "AvgPool3d": "avg_pool3d_backward",
    "AdaptiveAvgPool2d": "_adaptive_avg_pool2d_backward",
    "AdaptiveAvgPool3d": "_adaptive_avg_pool3d_backward",
    "AdaptiveMaxPool2d": "adaptive_max_pool2d_backward",
    "MaxPool3d": "max_pool3d_with_indices_backward",
    **{f"FractionalMaxPool{n}d": f"fractional_max_pool{n}d_backward" for n in (2, 3)},
    **{f"MaxUnpool{n}d": r"max_unpool\dd" for n in (1, 2, 3)},
    "interpolate": r"_?upsample_(\w*linear|bicubic|lanczos)\dd(_aa)?_backward",
    **{f"ReflectionPad{n}d": f"reflection_pad{n}d_backward" for n in (1, 2, 3)},
    "NLLLoss": "nll_loss2d_forward",  # only that for images adds atomically
    "CTCLoss": "_ctc_loss_backward",
    "EmbeddingBag": "_embedding_bag max",
    "put_": "put_?",
    "histc": "histc",
    "bincount": "bincount weights",
    "median": "(nan)?median dim",
    "grid_sample": r"grid_sampler_\dd_backward",
    "cumsum": "cumsum_? float",
    "scatter_reduce": "scatter_reduce_? prod",
    "resize_": "resize_ quantized",
}


class Operators(TorchDispatchMode):
    """Their names, each with the detail on which it depends whether it raises."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        details = {
            "_embedding_bag": lambda: args[4:5] == (2,) and "max",
            "bincount": lambda: len(args) > 1 and args[1] is not None and "weights",
            "median": lambda: len(args) > 1 and "dim",
            "nanmedian": lambda: len(args) > 1 and "dim",
            "cumsum": lambda: result.is_floating_point() and "float",
            "scatter_reduce": lambda: args[4],
            "resize": lambda: args[0].is_quantized and "quantized",
        }
        detail = details.get(name.rstrip("_"), bool)()
        self.seen.add(f"{name} {detail}" if detail else name)
        return result

    def raising(self):
        return {name for name in self.seen if re.fullmatch("|".join(RAISING.values()), name)}


@pytest.fixture
def deterministic():
    """As on CUDA."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_the_list_has_all_that_torch_documents():
    documented = torch.use_deterministic_algorithms.__doc__.split("operations will throw a")[1].split("In addition")[0]
    names = set(re.findall(r"\* :\w+:`[\w.]*?(\w+)`", documented))
    assert len(names) > 15 and names <= RAISING.keys()


def test_the_tasks_cover_every_objective_and_kind_of_data():
    possible = {(name, kind) for name, objective in OBJECTIVES.items() for kind in objective.data_kinds or [None]}
    assert set(TASKS.values()) == possible
    assert {kind for _, kind in possible} >= set(get_args(DataConfig.model_fields["kind"].annotation))


@pytest.mark.lengthy
@pytest.mark.parametrize("name", TASKS)
def test_no_task_needs_a_nondeterministic_cuda_kernel(name, pretrained, tiny_model, deterministic, monkeypatch):
    own = case(name, pretrained, tiny_model)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # so that the code takes its branches for a GPU
    keys = own.keys | {"device": "cpu", "train.steps": 1, "train.sample_tokens": 0}
    with Operators() as operators:
        run = RunFolder(trainkit.train(own.config, keys).run_dir)
    assert (task_kind_of(run.config), run.config.get("data", {}).get("kind")) == TASKS[name]
    assert any("backward" in name for name in operators.seen)
    assert operators.raising() == ({"_ctc_loss_backward"} if name == "wav2vec2" else set())  # it is moved to the CPU
    if name == "dinov2":
        assert "upsample_bicubic2d" in operators.seen
    if name in ("ensemble", "tabular"):
        assert "_embedding_bag" in operators.seen


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.interpolate(x, (4, 11), mode="bicubic"),
        lambda x: F.interpolate(x, 3, mode="bicubic", antialias=True),
        lambda x: F.interpolate(x, scale_factor=(0.73, 1.6), mode="bicubic"),
        lambda x: F.interpolate(x, (9, 5), mode="bilinear", align_corners=True),
        lambda x: torch.nn.AdaptiveAvgPool2d((3, 2))(x),
    ],
)
def test_resizing_by_matmuls_gives_torchs_values_and_gradients(resize, deterministic):
    images = torch.randn(2, 3, 7, 6, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with Operators() as theirs:
        expected = resize(images).square()
        expected_gradient = torch.autograd.grad(expected.sum(), images)
    with Operators() as ours:
        with deterministic_resizing():
            found = checkpoint(lambda x: resize(x).square(), images, use_reentrant=False)
        gradient = torch.autograd.grad(found.sum(), images)
    assert theirs.raising() and not ours.raising()
    torch.testing.assert_close((found, gradient), (expected, expected_gradient))
    torch.use_deterministic_algorithms(False)
    with deterministic_resizing():
        assert torch.equal(resize(images).square(), expected)


def test_an_apple_gpu_gets_the_same_text_embeddings_without_embedding_bag(monkeypatch):
    table, ids = torch.randn(9, 4, requires_grad=True), torch.tensor([[1.0, 8, 1], [3, 0, 0], [0, 0, 0]])

    def embedded():
        outputs = embed_ngrams(table, ids, 2.0, False)
        return outputs, torch.autograd.grad(outputs.square().sum(), table)

    expected = embedded()
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    with Operators() as operators:
        torch.testing.assert_close(embedded(), expected)
    assert not [name for name in operators.seen if "embedding_bag" in name]


def test_a_gpu_gets_the_same_number_embeddings_without_cumsum(monkeypatch):
    embedding, positions = NumberEmbedding([3, 7], [False, True], 4), 3 * torch.rand(5, 2)
    torch.nn.init.normal_(embedding.steps)
    expected = embedding(positions)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(embedding(positions), expected)


@pytest.mark.lengthy
def test_packed_texts_train_in_deterministic_mode_as_under_compile(finetune, deterministic):
    assert finetune("entities", {"train.steps": 1}).state == "completed"
