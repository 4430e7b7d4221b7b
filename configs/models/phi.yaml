# Phi base models.
# version: microsoft/phi-2
# version: microsoft/phi-1_5
# version: microsoft/phi-1
model:
  name_or_path: microsoft/phi-2
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
