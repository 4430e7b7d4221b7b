# Name the product in a photo, one of 81, with a small model that sees images.
# The photos and their labels are from the Grocery Store Dataset (Klasson, Zhang and Kjellström 2019, MIT).
# docs/performance.md describes grocery/train.jsonl. A folder of class folders works in its place.
output_dir: runs/grocery
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  quantization: null
  lora: {r: 32, alpha: 96, dropout: 0.1}
data:
  train: grocery/train.jsonl
  image_options: {do_image_splitting: false} # one tile of 512 pixels, and not 17
  global_batch_size: 8
optimizer:
  lr: 6e-4
  schedule: linear
  warmup_ratio: 0.05
trainer:
  max_epochs: 10
