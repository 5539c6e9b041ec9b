"""Flower's FedAvg on a job's sites, with the same model and local steps. The Python given as --peers runs this."""

import json
import sys
from typing import Any

import flwr
import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.federated.rounds.setup import job_setup
from trainkit.federated.rounds.validator import Validator
from trainkit.federated.simulation.sites import read_sites
from trainkit.training.optimizers.optim import make_adamw
from trainkit.training.optimizers.schedules import lr_factor
from trainkit.training.ranks import Ranks
from trainkit.training.runtime import Runtime
from trainkit.training.step import fresh_model
from trainkit.training.tensor_files import named_tensors

role, address, keys = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
torch.set_num_threads(1)
experiment = new_experiment(load_config(keys[0], keys[1:]))
config, model = experiment.config, fresh_model(experiment.task, experiment.config.seed)


def weights() -> list[Any]:
    return [parameters_to_vector(model.parameters()).detach().numpy()]


class Client(flwr.client.NumPyClient):  # type: ignore[misc]
    def __init__(self, number: int) -> None:
        torch.manual_seed(4 * config.seed + number)
        self.task, self.step = list(read_sites(experiment).tasks.values())[number], 0
        self.optimizer = make_adamw(model.parameters(), config.optim.lr, config.optim.weight_decay)

    def fit(self, parameters: Any, _: Any) -> Any:
        vector_to_parameters(torch.tensor(parameters[0]), model.parameters())
        for _ in range(config.job.local_steps):
            for group in self.optimizer.param_groups:
                group["lr"] = config.optim.lr * lr_factor(config.optim, self.step, config.train.steps)
            indices = torch.randperm(self.task.train_size)[: config.train.batch].tolist()
            total, count = self.task.loss(model, self.task.train_batch(indices, [0] * len(indices)))
            self.optimizer.zero_grad()
            (total / count).backward()
            clip_grad_norm_(model.parameters(), config.optim.clip)
            self.optimizer.step()
            self.step += 1
        return weights(), self.task.train_size, {}


def keep(_: int, parameters: Any, __: Any) -> None:
    """Each round's weights, with their loss on the sample as a job's coordinator computes it."""
    vector_to_parameters(torch.tensor(parameters[0]), model.parameters())
    _sums, metrics = validator.evaluate(validator.spec.flatten(named_tensors(model)))
    history.append((metrics["val_loss"], parameters[0].tolist()))


if role == "server":
    validator = Validator(job_setup(experiment, Runtime.choose(config, Ranks())))
    history: list[tuple[float, list[float]]] = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=4,
        min_available_clients=4,
        initial_parameters=flwr.common.ndarrays_to_parameters(weights()),
        evaluate_fn=keep,
    )
    print("ready", flush=True)
    rounds = flwr.server.ServerConfig(config.job.rounds)
    flwr.server.start_server(server_address=address, config=rounds, strategy=strategy)
    print(json.dumps({"last": history[-1][1], "best": min(history)[1]}))
else:
    flwr.client.start_client(server_address=address, client=Client(int(role)).to_client(), insecure=True)
