"""A LiteRT export's files, and a comparison of the interpreter's training steps with PyTorch's."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from trainkit.base import files
from trainkit.base.errors import InputError
from trainkit.base.hashing import sha256_bytes
from trainkit.config.load import load_config
from trainkit.config.optim import OptimConfig
from trainkit.data import fitted
from trainkit.data.image.preprocessor import ImagePreprocessor
from trainkit.exporters.litert.heads import device_head
from trainkit.exporters.litert.layers import layers_of
from trainkit.exporters.litert.signatures import Signatures
from trainkit.exporters.model_card import as_code
from trainkit.exporters.source import Source, Written, check_agreement
from trainkit.models.lora import train_only
from trainkit.models.shapes import output_size
from trainkit.runs.device_exports import DeviceExport, frozen_sha256
from trainkit.tasks.predictor import Predictor
from trainkit.training.optimizers.optim import make_adamw

FILE, APP_CONFIG = "model.tflite", "android_model_config.json"
TOLERANCE, CHECKED_STEPS, CHECKED_LR = 1e-3, 3, 1e-4
_USAGE = """import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

without_xnnpack = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
interpreter = Interpreter(f"{{folder}}/{file}", experimental_op_resolver_type=without_xnnpack)
x, y = np.zeros({shape}, np.float32), np.eye({outputs}, dtype=np.float32)[:1]
print(interpreter.get_signature_runner("train")(x=x, y=y, learning_rate=np.float32([1e-3])))
print(interpreter.get_signature_runner("infer")(x=x))"""


def write_litert(source: Source, folder: Path) -> Written:
    predictor = source.loaded
    assert isinstance(predictor, Predictor)
    head = device_head(predictor.head)
    list(layers_of(predictor.model))
    if source.config.model.lora:
        raise InputError(
            "A model with LoRA adapters cannot be exported to LiteRT. For inference alone, use --format onnx."
        )
    patterns = source.trainable or source.run.manifest.get("learner", {}).get("trainable")
    if patterns:
        train_only(predictor.model, patterns, "--trainable")
    optim = load_config({}).optim  # a learner has the default betas and clipping too
    (folder / FILE).write_bytes(content := Signatures(predictor, optim).to_bytes())
    named = dict(predictor.model.named_parameters())
    record = DeviceExport(
        source.checkpoint.name,
        patterns,
        {name: list(parameter.shape) for name, parameter in named.items() if parameter.requires_grad},
        frozen_sha256(
            {name: parameter.numpy().tobytes() for name, parameter in named.items() if not parameter.requires_grad}
        ),
        source.checkpoint.receipt()["labelSchemaSha256"],
    )
    (folder / APP_CONFIG).write_bytes(files.json_bytes(_app_config(predictor, record, sha256_bytes(content))))
    (folder / fitted.FILE).write_bytes(predictor.assets[fitted.FILE])
    difference = _difference(folder / FILE, predictor, optim)
    what = f"the losses and outputs over {CHECKED_STEPS} training steps"
    check = check_agreement("LiteRT's interpreter", what, difference, TOLERANCE)
    record.write(source.run.path, sha256_bytes(content))
    shape = (1, *predictor.info["shapes"]["input_shape"])
    is_image = isinstance(predictor.preprocessor, ImagePreprocessor)
    inputs = "(pixels / 255 - mean) / std, NCHW" if is_image else "a row as `trainkit.Learner.encode` gives it"
    notes = (
        f"`x` is {inputs}. `y` is {head.target_in_words}. "
        f"See {APP_CONFIG}. Any batch size works. Turn XNNPACK off. `save` and `restore` need Select TF Ops; "
        "`get_state` and `set_state` do not. `trainkit learn RUN --from-device DIR` takes back what the app saved."
        f"\n\nThese parameters train: {', '.join(map(as_code, record.tensors))}."
    )
    return Written(
        _USAGE.format(file=FILE, shape=shape, outputs=output_size(predictor.info["shapes"])), notes, check, difference
    )


def _app_config(predictor: Predictor, record: DeviceExport, model_sha256: str) -> dict[str, Any]:
    head = device_head(predictor.head)
    inputs: dict[str, Any] = {"inputShape": [1, *predictor.info["shapes"]["input_shape"]], "inputType": "FLOAT32"}
    if isinstance(images := predictor.preprocessor, ImagePreprocessor):
        inputs |= {"inputWidth": images.shape[2], "inputHeight": images.shape[1], "inputLayout": "NCHW"}
        inputs |= {"mean": images.mean, "std": images.std, "resizeMode": "stretch"}
    training = {f"{name}Signature": name for name in ("train", "infer", "save", "restore")} | {
        "imageInput": "x",
        "targetInput": "y",
        "lossOutput": "loss",
        "checkpointInput": "checkpoint_path",
        "learningRateInput": "learning_rate",
        "inferOutputs": [head.infer_output],
        "targetEncoding": head.target_encoding,
        "targetShape": [1, output_size(predictor.info["shapes"])],
        "scope": ", ".join(record.trainable or ["all"]),
    }
    outputs = {"labels": predictor.labels, "scoreActivation": head.score_activation}
    if weights := predictor.head.calibration.get("decision_weights"):
        outputs["decisionWeights"] = weights
    bindings = {"modelSha256": model_sha256, "labelSchemaSha256": record.label_schema_sha256}
    return {"schema": 1, "task": predictor.config.task_kind, **inputs, **outputs, **bindings, "training": training}


def _difference(path: Path, predictor: Predictor, optim: OptimConfig) -> float:
    """Relative to the size of the outputs, where that is over 1."""
    interpreter = Interpreter(
        model_content=path.read_bytes(), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    train, infer = map(interpreter.get_signature_runner, ("train", "infer"))
    head = device_head(predictor.head)
    model = copy.deepcopy(predictor.model)
    draws = torch.Generator().manual_seed(0)
    optimizer = make_adamw(model.parameters(), CHECKED_LR, 0.0, optim.betas)
    pairs = []
    for batch in range(1, CHECKED_STEPS + 1):
        x = torch.randn(batch, *predictor.info["shapes"]["input_shape"], generator=draws)
        targets, y = head.made_up_targets(batch, draws)
        found = train(x=x.numpy(), y=y.float().numpy(), learning_rate=np.array([CHECKED_LR], np.float32))["loss"]
        (loss := predictor.head.loss(model(x), targets)[0] / batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), optim.clip)
        optimizer.step()
        optimizer.zero_grad()
        pairs += [
            (found, loss),
            (infer(x=x.numpy())[head.infer_output], predictor.decode_output(model(x))),
        ]
    errors = [
        (torch.tensor(found) - own.detach()).abs().max() / own.detach().abs().max().clamp_min(1) for found, own in pairs
    ]
    return float(torch.stack([error.double() for error in errors]).max())
