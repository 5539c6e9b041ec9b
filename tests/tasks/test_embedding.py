"""Embeddings: the loss, the split, the metrics, vectors, search and exports, beside sentence-transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation, losses, modules

import trainkit
from tests.encoders import write_lines
from tests.helpers import newest_run, run_process
from trainkit.config.load import load_config
from trainkit.experiment.build import new_experiment
from trainkit.runs.folder import RunFolder

TEXTS = ["a b c ?", "0 1", "We met Ada in Rome, on 3 May."]
PROMPTS = {"query": "q: ", "document": "d: "}


def task_for(finetune, records, **keys):
    config, usual = finetune.setup("embedding")
    return new_experiment(load_config(config, usual | {"data.path": write_lines("own.jsonl", records)} | keys)).task


def sentence_model(finetune, pooling, normalises, folder="base", **options):
    encoder = modules.Transformer(str(finetune.setup("embedding")[1]["model.pretrained"]), max_seq_length=12)
    parts = [encoder, modules.Pooling(32, pooling), *([modules.Normalize()] if normalises else [])]
    model = SentenceTransformer(modules=parts, device="cpu", **options)
    model.save(folder, create_model_card=False)
    return model.eval()


def pairs():
    return list(map(json.loads, Path("pairs.jsonl").read_text().splitlines()))


def test_the_loss_and_its_gradients_are_sentence_transformers(finetune):
    theirs = sentence_model(finetune, "mean", False)
    records = [pair | {"negative": f"x {number}"} for number, pair in enumerate(pairs()[:8])]
    task = task_for(finetune, records, **{"data.val_path": write_lines("val.jsonl", records[:2])})
    model = task.build_model()
    total, count = task.loss(model, task.train_batch(range(8), [0] * 8))
    columns = [theirs.preprocess([record[name] for record in records]) for name in records[0]]
    expected = losses.MultipleNegativesRankingLoss(theirs)(columns, None)
    (total / count).backward()
    expected.backward()
    assert total.item() / count == pytest.approx(expected.item(), abs=1e-5)
    for name, parameter in theirs[0].auto_model.named_parameters():
        torch.testing.assert_close(model.network.get_parameter(name).grad, parameter.grad, atol=1e-4, rtol=1e-3)


def test_a_text_is_no_negative_of_itself_or_of_its_other_matches(finetune):
    records = [("a", "x"), ("b", "X"), ("a", "y"), ("x", "a"), ("b", "y"), ("c", "d")]
    task = task_for(finetune, [{"anchor": q, "positive": d} for q, d in records], **{"data.val_path": "pairs.jsonl"})
    model = task.build_model()

    def loss(*rows):
        return task.loss(model, task.train_batch(rows, [0] * len(rows)))[0].item()

    assert loss(0, 1) == loss(0, 2) == loss(0, 3) == loss(0, 4) == 0 < loss(0, 5)


def weights(result):
    return load_file(RunFolder(result.run_dir).store.current().path / "model.safetensors")


PLAIN_SGD = {"optim.kind": "sgd", "optim.lr": 0.05, "train.steps": 4, "train.batch": 9}


def test_the_result_does_not_depend_on_the_micro_batch(finetune):
    finetune.setup("embedding")
    records = [pair | {"negatives": [f"x {number}"] * (number % 2)} for number, pair in enumerate(pairs())]
    keys = PLAIN_SGD | {"data.path": write_lines("own.jsonl", records)}
    whole, parts = (finetune("embedding", keys | {"train.micro_batch": rows}) for rows in (None, 2))
    torch.testing.assert_close(weights(whole), weights(parts), atol=1e-5, rtol=0)
    losses = [[row["loss"] for row in RunFolder(r.run_dir).metrics() if "loss" in row] for r in (whole, parts)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) and whole.figures == pytest.approx(parts.figures)


@pytest.mark.lengthy
def test_the_result_does_not_depend_on_the_ranks(finetune):
    config, usual = finetune.setup("embedding")
    keys = [f"{name}={value}" for name, value in (usual | PLAIN_SGD).items()]
    assert run_process("run", config, *keys, "train.micro_batch=2", "--nproc", 2).returncode == 0
    ranks = trainkit.resume(newest_run().path)
    alone = finetune("embedding", PLAIN_SGD)
    torch.testing.assert_close(weights(ranks), weights(alone), atol=1e-5, rtol=0)
    assert ranks.figures == pytest.approx(alone.figures)


def test_a_paused_run_resumes_to_the_same_weights(finetune):
    keys = {"train.micro_batch": 3, "train.default_checkpoint": "current"}
    paused = finetune("embedding", keys, stop_at=5)
    assert trainkit.resume(paused).weights_sha256 == finetune("embedding", keys).weights_sha256


def test_no_text_is_on_both_sides_and_mined_negatives_do_not_tie_them(finetune):
    chain = [{"anchor": f"c {n}", "positive": f"C  {n + 1}"} for n in range(30)]
    shared = [{"anchor": f"q {n}", "positive": f"d {n // 2}", "neg": [f"d {n % 97}", f"x {n % 7}"]} for n in range(400)]
    task = task_for(finetune, chain + shared)
    train, val = (
        task.table.texts_of(rows) | {number for row in rows for number in task.table.negatives[row]}
        for rows in (task.train_rows, task.val_rows)
    )
    assert train.isdisjoint(val) and 38 <= task.val_size <= 48 and task.train_size + task.val_size == 430
    assert task.val_rows.min() >= len(chain)


def test_it_learns_and_its_metrics_are_sentence_transformers(finetune, cli):
    result = finetune("embedding", {"train.steps": 60, "train.batch": 32, "data.val_fraction": 0.3})
    assert result.after["val_mrr"] > result.before["val_mrr"] + 0.3 and "val_mrr" in result.before_intervals
    trainkit.export(result, "out")
    held = list({frozenset(pair["positive"]): pair for pair in pairs()}.values())
    held[:20] = [pair | {"anchor": pair["anchor"][:3] + " ?" * n} for n, pair in enumerate(held[:20])]  # ambiguous
    queries, corpus = ({str(n): pair[name] for n, pair in enumerate(held)} for name in ("anchor", "positive"))
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries, corpus, {key: {key} for key in queries}, mrr_at_k=[1000], precision_recall_at_k=[1, 10]
    )
    expected = evaluator(SentenceTransformer("out", device="cpu"))
    report = cli("eval", "--data", write_lines("held.jsonl", held), "train.micro_batch=7", "--json", "--worst", 3).json
    for ours, theirs in (("recall_at_1", "recall@1"), ("recall_at_10", "recall@10"), ("mrr", "mrr@1000")):
        assert report[f"val_{ours}"] == pytest.approx(expected[f"cosine_{theirs}"])
    assert report["val_documents"] == len(held) and report["val_recall_at_1"] < 1
    assert all(mistake["true"] != mistake["text"] for mistake in report["worst"])


def test_it_says_when_the_base_model_was_better(finetune, cli):
    good = finetune("embedding", {"train.steps": 60, "train.batch": 32})
    config, usual = finetune.setup("embedding")
    keys = usual | {"model.pretrained": good.run_dir, "optim.lr": 1}
    assert "started from was better: MRR" in cli("run", config, *(f"{key}={value}" for key, value in keys.items())).out


@pytest.mark.parametrize(
    ("pooling", "normalises", "keys"), [("mean", True, {}), ("cls", False, {"model.lora.rank": 2}), ("max", True, {})]
)
def test_the_base_models_pooling_prefixes_and_length_stay_through_an_export(pooling, normalises, keys, finetune):
    def check(ours, theirs):
        methods = {None: theirs.encode, "query": theirs.encode_query, "document": theirs.encode_document}
        for input_type, encode in methods.items():
            np.testing.assert_allclose(ours.encode(TEXTS, input_type), encode(TEXTS), atol=1e-5)

    base = sentence_model(finetune, pooling, normalises, prompts=PROMPTS, default_prompt_name=None if keys else "query")
    check(trainkit.load("./base"), base)
    run = finetune("embedding", {"model.pretrained": "./base"} | keys)
    exec(trainkit.export(run, "out")["usage"], found := {"folder": "out"})
    check(trainkit.load(run), found["model"])
    check(trainkit.load("./out"), found["model"])
    assert found["model"].prompts == PROMPTS and found["model"][1].pooling_mode == pooling
    assert np.abs(found["model"].encode(TEXTS) - base.encode(TEXTS)).max() > 1e-3


def test_a_model_with_other_modules_is_refused_for_embeddings_and_can_still_classify(finetune):
    model = sentence_model(finetune, "mean", False)
    model.append(modules.Dense(32, 8)).save("dense", create_model_card=False)
    for attempt in (lambda: trainkit.load("./dense"), lambda: finetune("embedding", {"model.pretrained": "./dense"})):
        with pytest.raises(trainkit.InputError, match="has the modules Transformer, Pooling, Dense"):
            attempt()
    files = trainkit.export(
        finetune("bert", {"model.pretrained": "./dense", "model.context": 12, "train.steps": 1}), "out"
    )["files"]
    assert "modules.json" not in files


def test_predict_writes_vectors_and_searches_a_corpus(finetune, cli):
    model = trainkit.load(finetune("embedding", {"data.query_prefix": "q: "}))
    Path("texts.txt").write_text("\n".join(TEXTS))
    assert "has prefixes" in cli("predict", "texts.txt", "--npy", "plain.npy").err
    cli("predict", "texts.txt", "--as", "query", "--npy", "queries.npy")
    np.testing.assert_allclose(np.load("queries.npy"), model.encode([f"q: {text}" for text in TEXTS]), atol=1e-6)
    assert "new file" in cli("predict", "texts.txt", "--npy", "plain.npy", status=2).err
    rows = cli("predict", "texts.txt", "--csv").out.splitlines()[1:]
    assert np.array_equal(np.array([row.split(",")[1:] for row in rows], np.float32), np.load("plain.npy"))

    documents = [pair["positive"] for pair in pairs()[:20]]
    write_lines("corpus.jsonl", [{"_id": f"d{n}", "text": text} for n, text in enumerate(documents)])
    found = cli("predict", "texts.txt", "--corpus", "corpus.jsonl", "--top", 2, "--json").json["predictions"]
    nearest = np.argsort(-np.load("queries.npy") @ model.encode(documents).T)[:, :2]
    assert [[hit["ids"]["id"] for hit in query["hits"]] for query in found] == [
        [f"d{n}" for n in row] for row in nearest
    ]
    assert len(cli("predict", "pairs.jsonl", "--corpus", "pairs.jsonl", "--csv").out.splitlines()) == 1 + 3 * 120


@pytest.mark.lengthy
def test_its_onnx_export_has_the_same_vectors(finetune):
    run = finetune("embedding")
    exec(trainkit.export(run, "onnx", format="onnx")["usage"], found := {"folder": "onnx"})
    [vectors] = found["onnxruntime"].InferenceSession("onnx/model.onnx").run(["embedding"], found["inputs"])
    np.testing.assert_allclose(vectors, trainkit.load(run).encode(["some text", "a longer text than that"]), atol=1e-5)


@pytest.mark.lengthy
def test_sites_train_it_but_not_with_differential_privacy(finetune):
    job = {"federated.local_data": True, "federated.rounds": 3, "federated.local_steps": 15, "federated.volunteers": 2}
    job |= {"train.steps": None, "train.micro_batch": 8, "train.batch": 16}
    assert finetune("embedding", job).figures["val_mrr"] > finetune("embedding").before["val_mrr"] + 0.2
    with pytest.raises(trainkit.InputError, match="each other's negatives"):
        finetune("embedding", job | {"federated.privacy.epsilon": 3})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_a_hub_model_has_the_vectors_that_sentence_transformers_gives(name):
    texts = [*TEXTS, "A long text. " * 200]
    ours, theirs = trainkit.load(name), SentenceTransformer(name, device="cpu")
    np.testing.assert_allclose(ours.encode(texts), theirs.encode(texts), atol=1e-5)
    np.testing.assert_allclose(
        ours.encode(texts, "query"), theirs.encode(texts, prompt="query: " * ("e5" in name)), atol=1e-5
    )
