# QLoRA on every GPU of a machine, each with the whole model.
output_dir: runs/ddp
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
  devices: auto
  strategy: ddp
