model:
  name_or_path: base
  lora: {r: 2, alpha: 8}
  adapter: run/adapter
objective: dpo
data:
  train: pairs.jsonl
  val_size: 2
  system_prompt: Add.
  global_batch_size: 4
optimizer: {lr: 1e-4}
checkpoint: {every: 4}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
