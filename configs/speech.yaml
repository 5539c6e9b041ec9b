# Fine-tunes a speech recogniser on a folder of clips.
# It needs the extra: pip install ".[speech]"
# Give a folder with a metadata.csv that has the columns file_name and text: data.path=my_clips
# yaml-language-server: $schema=schema.json
data:
  kind: audio
  path: clips
  val_fraction: 0.2
model:
  pretrained: openai/whisper-tiny   # or, for CTC, facebook/wav2vec2-base-960h
  freeze_encoder: true
optim:
  lr: 5e-5
  warmup: 4
  weight_decay: 0.01
train:
  epochs: 2
  batch: 8
  rehearsal: 2          # so that Whisper keeps what it knows of other speech
