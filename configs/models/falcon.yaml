# Falcon base model.
# version: tiiuae/falcon-7b
model:
  name_or_path: tiiuae/falcon-7b
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
