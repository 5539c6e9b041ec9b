"""The signatures of a .tflite file. All that may change is one variable, laid out as `DeviceExport` says."""

import numpy as np

from trainkit.config.optim import OptimConfig
from trainkit.exporters.litert import layers
from trainkit.exporters.litert.flatbuffer import Model, Subgraph, Value
from trainkit.exporters.litert.heads import device_head
from trainkit.tasks.predictor import Predictor

EPSILON = 1e-8  # Adam's
_INITIALISER = 1  # the subgraph's index


class Signatures:
    """Frozen parameters are constants, so no call can change them."""

    def __init__(self, predictor: Predictor, optim: OptimConfig) -> None:
        self._predictor = predictor
        self._head = device_head(predictor.head)
        self._optim = optim
        self._model = Model()
        self._parameters = dict(predictor.model.named_parameters())
        self._trained = [name for name, parameter in self._parameters.items() if parameter.requires_grad]
        self._count = sum(self._parameters[name].numel() for name in self._trained)
        self._size = 3 * self._count + 1

    def to_bytes(self) -> bytes:
        self._infer()
        self._initialise()
        self._train()
        graph, handle = self._begin("get_state")
        graph.finish({"state": self._read(graph, handle)})
        graph, handle = self._begin("set_state")
        self._assign(graph, handle, graph.input("state", [self._size]))
        graph, handle = self._begin("save")
        state = self._read(graph, handle)
        graph.flex("SaveV2", [graph.input("checkpoint_path", [], "string"), ["state"], [""], state], None)
        graph.finish({"steps": self._steps(graph, state)})
        graph, handle = self._begin("restore")
        self._assign(
            graph,
            handle,
            graph.flex("RestoreV2", [graph.input("checkpoint_path", [], "string"), ["state"], [""]], [self._size]),
        )
        return self._model.to_bytes()

    def _begin(self, name: str) -> tuple[Subgraph, Value]:
        graph = Subgraph(self._model, name)
        if graph.index != _INITIALISER:
            graph.op("CALL_ONCE", [], None, "CallOnce", initSubgraphIndex=_INITIALISER)
        return graph, graph.op("VAR_HANDLE", [], [], "VarHandle", "resource", container="", sharedName="state")

    def _read(self, graph: Subgraph, handle: Value) -> Value:
        return graph.op("READ_VARIABLE", [handle], [self._size])

    def _assign(self, graph: Subgraph, handle: Value, state: Value) -> None:
        graph.op("ASSIGN_VARIABLE", [handle, state], None)
        graph.finish({"steps": self._steps(graph, self._read(graph, handle))})

    def _steps(self, graph: Subgraph, state: Value) -> Value:
        return graph.slice(state, [self._size - 1], [1])

    def _initialise(self) -> None:
        graph, handle = self._begin("initialise")
        weights = np.concatenate([self._parameters[name].detach().numpy().ravel() for name in self._trained])
        graph.op(
            "ASSIGN_VARIABLE", [handle, graph.op("PAD", [weights, [[0, 2 * self._count + 1]]], [self._size])], None
        )

    def _forward(self, graph: Subgraph, state: Value) -> tuple[Value, list[tuple[str, layers.Backward]]]:
        weights, start = {}, 0
        for name, parameter in self._parameters.items():
            if name in self._trained:
                weights[name] = graph.reshape(graph.slice(state, [start], [parameter.numel()]), *parameter.shape)
                start += parameter.numel()
            else:
                weights[name] = graph.value(parameter.detach().numpy())
        x = graph.input("x", [-1, *self._predictor.info["shapes"]["input_shape"]])
        return layers.forward(graph, self._predictor.model, x, weights)

    def _infer(self) -> None:
        graph, handle = self._begin("infer")
        outputs = self._forward(graph, self._read(graph, handle))[0]
        graph.finish(self._head.infer(graph, outputs))

    def _train(self) -> None:
        graph, handle = self._begin("train")
        state = self._read(graph, handle)
        outputs, tape = self._forward(graph, state)
        losses, slopes = self._head.loss(graph, outputs, graph.input("y", outputs.shape))
        examples = graph.reduce("SUM", graph.binary("Add", graph.unary("ZEROS_LIKE", losses), 1.0), 0)
        found = layers.gradients(tape, graph.binary("Div", slopes, examples), self._trained)
        grad = graph.concat([graph.reshape(found[name], self._parameters[name].numel()) for name in self._trained], 0)
        loss = graph.binary("Div", graph.reduce("SUM", losses, 0), examples)
        graph.op("ASSIGN_VARIABLE", [handle, self._adam(graph, state, grad, graph.input("learning_rate", [1]))], None)
        graph.finish({"loss": loss})

    def _adam(self, graph: Subgraph, state: Value, grad: Value, lr: Value) -> Value:
        do, (beta1, beta2) = graph.binary, self._optim.betas
        weights, mean, square = (graph.slice(state, [part * self._count], [self._count]) for part in range(3))
        norm = graph.unary("SQRT", graph.reduce("SUM", do("Mul", grad, grad), 0))
        grad = do("Mul", grad, graph.op("MINIMUM", [do("Div", self._optim.clip, do("Add", norm, 1e-6)), 1.0], []))
        steps = do("Add", self._steps(graph, state), 1.0)
        mean = do("Add", do("Mul", mean, beta1), do("Mul", grad, 1 - beta1))
        square = do("Add", do("Mul", square, beta2), do("Mul", do("Mul", grad, grad), 1 - beta2))
        first, second = (do("Sub", 1.0, do("Pow", [beta], steps)) for beta in (beta1, beta2))
        change = do("Div", mean, do("Add", graph.unary("SQRT", do("Div", square, second)), EPSILON))
        return graph.concat([do("Sub", weights, do("Mul", change, do("Div", lr, first))), mean, square, steps], 0)
