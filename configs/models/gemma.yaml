# Gemma base models. Gated: accept the terms on the Hub and set HF_TOKEN.
# version: google/gemma-2b
# version: google/gemma-7b
model:
  name_or_path: google/gemma-2b
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
