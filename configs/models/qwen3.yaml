# Qwen3 chat models.
# version: Qwen/Qwen3-0.6B
# version: Qwen/Qwen3-1.7B
# version: Qwen/Qwen3-4B
# version: Qwen/Qwen3-8B
model:
  name_or_path: Qwen/Qwen3-0.6B
  quantization: nf4
tokenizer:
  chat_template_kwargs: {enable_thinking: false}
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  cutoff_len: 2048
  global_batch_size: 16
