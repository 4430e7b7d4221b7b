# QLoRA with the 4-bit model sharded over every GPU of a machine.
output_dir: runs/fsdp
model:
  name_or_path: Qwen/Qwen3-32B
data:
  train: {path: philschmid/dolly-15k-oai-style, split: train}
  val_size: 200
  global_batch_size: 64 # over all devices
checkpoint:
  every: 50
trainer:
  accelerator: gpu
  devices: auto
  strategy: fsdp
