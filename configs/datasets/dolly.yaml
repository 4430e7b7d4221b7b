# Dolly: 15,000 instructions with their answers.
model:
  name_or_path: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
