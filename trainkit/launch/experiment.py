"""A config and its data, made into a task that is ready to train. Each kind of data has its builder here."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.base import units
from trainkit.base.hashing import sha256_json
from trainkit.config.schema import Config
from trainkit.data import tokenizer as tokenizers
from trainkit.data.bins import require_window
from trainkit.data.corpus import Corpus, prepare_corpus
from trainkit.data.sources import Sources
from trainkit.models.sizes import activation_count, parameter_count
from trainkit.runs.generation import Binding

if TYPE_CHECKING:
    from trainkit.training.journal import Companions
    from trainkit.training.task import Task


@dataclass(frozen=True)
class Experiment:
    config: Config  # with the keys filled in that depend on the data
    task: "Task"
    binding: Binding
    companions: "Companions"
    facts: dict[str, Any]  # the sizes of the data
    description: str  # the same in words
    parameters: int
    activations: int  # numbers kept for the backward pass, for each example


def binding_of(config: Config, tokenizer: tokenizers.Tokenizer) -> Binding:
    return Binding(sha256_json(config.model.architecture() | {"vocab_size": tokenizer.vocab_size}), tokenizer.sha256)


def checked_corpus(config: Config, sources: Sources, kept: Path | None = None) -> Corpus:
    corpus = prepare_corpus(
        config.data, sources, tokenizers.Tokenizer.from_file(kept / tokenizers.FILE) if kept else None
    )
    for split, name, fraction in [(corpus.train, "training", "lower"), (corpus.val, "validation", "raise")]:
        advice = "Use more text" + ("" if "val_path" in sources else f", {fraction} data.val_fraction,")
        require_window(split.tokens, config.model.context, f"The {name} split", f"{advice} or lower model.context.")
    return corpus


def corpus_facts(corpus: Corpus) -> dict[str, Any]:
    return {
        "train_tokens": len(corpus.train.tokens),
        "val_tokens": len(corpus.val.tokens),
        "vocab_size": corpus.tokenizer.vocab_size,
    }


def build_experiment(config: Config, sources: Sources, kept: Path | None = None) -> Experiment:
    """`kept` is a folder that holds the tokenizer which the run already has."""
    corpus = checked_corpus(config, sources, kept)

    # torch takes seconds to import, so data that is refused is refused before it.
    from trainkit.training.journal import Companions
    from trainkit.training.language import LanguageTask

    tokenizer, facts = corpus.tokenizer, corpus_facts(corpus)
    task = LanguageTask(config, corpus)
    return Experiment(
        config=config.sized(task.train_size),
        task=task,
        binding=binding_of(config, tokenizer),
        companions=Companions(corpus.revision, {tokenizers.FILE: tokenizer.definition.encode()}, _text_info(corpus)),
        facts=facts,
        description=(
            f"{units.count(facts['train_tokens'])} training and {units.count(facts['val_tokens'])} validation tokens, "
            f"vocabulary of {tokenizer.vocab_size:,}"
        ),
        parameters=parameter_count(config.model, tokenizer.vocab_size),
        activations=activation_count(config.model, tokenizer.vocab_size),
    )


def _text_info(corpus: Corpus) -> dict[str, Any]:
    """What sampling needs to know of the training text. A model that never saw end-of-text cannot start from it."""
    tokenizer, train = corpus.tokenizer, corpus.train
    first = next(train.tokens.pieces())[:4096].tolist()
    line_breaks = (token for token in dict.fromkeys(first) if tokenizer.decode([token]) == "\n")
    start = tokenizer.end_of_text if train.has_breaks else next(line_breaks, first[0])
    return {"start_token": start, "has_documents": train.has_breaks}
