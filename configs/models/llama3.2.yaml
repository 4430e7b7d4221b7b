# Llama 3.2 chat models. Gated: accept the terms on the Hub and set HF_TOKEN.
# version: meta-llama/Llama-3.2-1B-Instruct
# version: meta-llama/Llama-3.2-3B-Instruct
model:
  name_or_path: meta-llama/Llama-3.2-1B-Instruct
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
