# A retriever for SciFact's claims and abstracts (Wadden et al. 2020), in a size that a CPU can train.
# docs/performance.md describes the folder. First: ltune mine scifact --output scifact.jsonl
output_dir: runs/scifact
objective: {name: contrastive, temperature: 0.02, negatives: 1}
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  quantization: nf4
  lora: {r: 16, alpha: 32}
data:
  train: scifact.jsonl
  cutoff_len: 160
  global_batch_size: 16
optimizer:
  lr: 5e-4
  schedule: linear
  warmup_ratio: 0.1
trainer:
  max_epochs: 2
