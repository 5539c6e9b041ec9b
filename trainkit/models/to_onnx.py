"""torch's ONNX exporter, without its logs. It needs the extra `onnx`."""

import io
import logging
import warnings
from contextlib import ExitStack, redirect_stderr
from typing import Any

import onnx
import torch
from torch import nn

OPSET = 20


def to_onnx(module: nn.Module, inputs: tuple[Any, ...], axes: Any = None, **options: Any) -> onnx.ModelProto:
    """`axes` are torch.export's dynamic shapes, and `options` go to `torch.onnx.export`."""
    with ExitStack() as quiet:
        quiet.enter_context(warnings.catch_warnings(action="ignore"))
        quiet.enter_context(redirect_stderr(io.StringIO()))
        quiet.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        traced = torch.export.export(module, inputs, dynamic_shapes=axes and tuple(axes), strict=False)
        program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, verbose=False, **options)
    assert program
    model: onnx.ModelProto = program.model_proto
    for part in (*model.graph.node, *model.graph.initializer, *model.graph.value_info):
        del part.metadata_props[:]  # stack traces, with the paths of this machine
    return model
