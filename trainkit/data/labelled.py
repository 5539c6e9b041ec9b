"""A config's labelled data, from tables or images, before anything is fitted on it or held out."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainkit.base.errors import InputError
from trainkit.config.data import DataConfig
from trainkit.config.schema import Config
from trainkit.data import fitted
from trainkit.data.choose_split import KeptSplit
from trainkit.data.fitted import Fitted, preprocessor_for
from trainkit.data.io.sources import Sources
from trainkit.data.preprocessor import RawExamples, SplitFiles
from trainkit.data.splits import HashSplit, split_revision
from trainkit.data.transformers_files import TransformersFiles


@dataclass(frozen=True)
class LabelledData:
    config: DataConfig
    sources: Sources
    raw: RawExamples  # of data.path
    pretrained: TransformersFiles | None
    fitted: Fitted | None = None  # what the model already has
    fitted_file: bytes | None = None  # and the file that holds it
    split: KeptSplit | None = None  # its run's

    @property
    def revision(self) -> str:
        return split_revision(self.sources, self.config)

    def validation_part(self) -> RawExamples:
        """The validation examples, read as if there were no others. The split must be by hash, or a given one."""
        if "val_path" in self.sources:
            preprocessor = preprocessor_for(self.config.kind, self.pretrained)
            raw: RawExamples = preprocessor.read_to_fit(SplitFiles.of(self.sources, "val"), self.config)
            return raw
        _, val_rows = HashSplit(self.config.val_fraction).of_hashes(self.raw.hashes())
        return self.raw.part(val_rows.tolist())


def read_labelled_data(config: Config, sources: Sources, assets: Mapping[str, bytes], is_new: bool) -> LabelledData:
    data = config.data
    pretrained = TransformersFiles.from_assets(assets)
    if pretrained and (data.image_size or data.standardise is not None):
        raise InputError("A pretrained model has its own preprocessing. Remove data.image_size and data.standardise.")
    stored = Fitted.from_assets(assets) if fitted.FILE in assets else None
    read = stored.preprocessor.read if stored else preprocessor_for(data.kind, pretrained).read_to_fit
    raw = read(SplitFiles.of(sources, "train"), data)
    raw.check_named_columns()
    if config.is_refit and sources.get("val_path"):
        raw = raw.joined(read(SplitFiles.of(sources, "val"), data))
    return LabelledData(data, sources, raw, pretrained, stored, assets.get(fitted.FILE), KeptSplit.from_assets(assets))
