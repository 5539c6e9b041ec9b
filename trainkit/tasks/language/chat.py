"""Learning to reply, from conversations."""

from collections.abc import Mapping

from trainkit.base.files import read_json
from trainkit.base.user_code import Code
from trainkit.config.schema import Config
from trainkit.data.chat.chat_tokens import with_template
from trainkit.data.chat.conversations import is_conversation
from trainkit.data.chat.dataset import ChatData, ExampleMaker, first_record, read_chats
from trainkit.data.io.sources import Sources
from trainkit.inference.sampling import Sampling
from trainkit.models.families import family_of
from trainkit.runs import predictions
from trainkit.runs.folder import RunFolder
from trainkit.tasks.base import BuildModel, PreparedTask
from trainkit.tasks.language.conversations import ConversationTask
from trainkit.tasks.language.model import LanguageModel, language_shapes, prepared_language_task
from trainkit.tasks.language.replies import ReplyTask
from trainkit.tasks.language.token_loss import token_task_without_data
from trainkit.training.task import Task

EVAL_REPLIES = 256  # for `eval`, on a run that generated none


class ChatModel(LanguageModel):
    next_command = ("chat",)
    expects_chat = True

    @classmethod
    def stored_example(cls, run: RunFolder, step: int) -> str | None:
        folder = run.path / predictions.FOLDER
        items = read_json(folder / predictions.ITEMS).get("items")
        outputs = read_json(folder / f"step_{step}.json").get("outputs")
        if not (items and outputs):
            return None
        return str(items[0]["prompt"] + (outputs[0]["text"] if isinstance(outputs[0], dict) else outputs[0]))

    def example_text(self) -> str:
        """Its reply to a conversation of the validation set, if the run stored one."""
        items = read_json(self.run.path / predictions.FOLDER / predictions.ITEMS).get("items") if self.run else None
        prompt: str = items[0]["prompt"] if items else self.tokenizer.decode(self.chat_ids("Who are you?"))
        reply = self.stream(self.tokenizer.encode(prompt), self.config.train.sample_tokens, Sampling(0))
        return prompt + "".join(reply)

    def task_on_own_data(self, config: Config, data: ChatData) -> Task:
        config = with_eval_replies(config, EVAL_REPLIES)
        return ReplyTask(config, data, lambda: self.model, self.scores(config))


def prepare(config: Config, data: ChatData, code: Mapping[str, Code], build: BuildModel) -> PreparedTask:
    shapes = language_shapes(config, data.tokenizer, data.prompting)
    if config.can_generate and config.train.eval_replies is not None:  # a stored run may lack the key
        task: Task = ReplyTask(config, data, lambda: build(shapes), [code[spec] for spec in config.scores])
    else:
        task = ConversationTask(config, data, lambda: build(shapes))
    return prepared_language_task(config, data, task, shapes)


def on_other_data(loaded: LanguageModel, config: Config, sources: Sources) -> Task | None:
    record = first_record(sources["path"][0], config.data.encoding)
    is_text = config.data.kind != "chat" and "text" in record and "messages" not in record
    if is_text or not is_conversation(record) or family_of(config).predicts_last_token_only:
        return None
    data = other_chats(loaded, config, sources, are_pairs=False)
    config = with_eval_replies(config, len(data.val))
    return ReplyTask(config, data, lambda: loaded.model, loaded.scores(config))


def other_chats(
    loaded: LanguageModel,
    config: Config,
    sources: Sources,
    are_pairs: bool,
    maker_class: type[ExampleMaker] = ExampleMaker,
) -> ChatData:
    prompting = with_template(loaded.prompting, loaded.tokenizer, None)
    chats = read_chats(sources["path"], config, loaded.tokenizer, prompting, are_pairs, maker_class)
    return ChatData(loaded.tokenizer, prompting, chats, chats, are_pairs)


def with_eval_replies(config: Config, default: int) -> Config:
    if config.train.eval_replies is not None:
        return config
    return config.model_copy(update={"train": config.train.model_copy(update={"eval_replies": default})})


MODEL = ChatModel
without_data = token_task_without_data
