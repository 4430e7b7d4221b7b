model:
  name_or_path: base
  lora: {r: 2, alpha: 8}
data:
  train: train.jsonl
  val_size: 4
  system_prompt: Add.
  global_batch_size: 4
optimizer: {lr: 1e-2}
checkpoint: {every: 4}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
