# Llama 2 base model. Gated: accept the terms on the Hub and set HF_TOKEN.
# version: meta-llama/Llama-2-7b-hf
model:
  name_or_path: meta-llama/Llama-2-7b-hf
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
