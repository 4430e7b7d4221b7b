# SmolLM2 chat models. The smallest trains on a CPU.
# version: HuggingFaceTB/SmolLM2-135M-Instruct
# version: HuggingFaceTB/SmolLM2-360M-Instruct
# version: HuggingFaceTB/SmolLM2-1.7B-Instruct
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
