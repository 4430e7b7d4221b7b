# TinyLlama base models, from five points in their pretraining.
# version: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
# version: TinyLlama/TinyLlama-1.1B-intermediate-step-1195k-token-2.5T
# version: TinyLlama/TinyLlama-1.1B-intermediate-step-715k-1.5T
# version: TinyLlama/TinyLlama-1.1B-intermediate-step-240k-503b
# version: TinyLlama/TinyLlama-1.1B-step-50K-105b
model:
  name_or_path: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
