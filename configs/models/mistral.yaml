# Mistral base model.
# version: mistralai/Mistral-7B-v0.1
model:
  name_or_path: mistralai/Mistral-7B-v0.1
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
