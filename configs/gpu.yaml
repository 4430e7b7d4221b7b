# QLoRA on one GPU.
output_dir: runs/gpu
model:
  name_or_path: Qwen/Qwen3-1.7B
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  global_batch_size: 64 # over all devices
checkpoint:
  every: 50
trainer:
  accelerator: gpu
  devices: 1
