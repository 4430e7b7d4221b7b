# Name the product in a photo, one of 81, with a small model that sees images.
# The photos and their labels are from the Grocery Store Dataset (Klasson, Zhang and Kjellström 2019, MIT).
# docs/performance.md describes grocery/train.jsonl. A folder of class folders works in its place.
output_dir: runs/grocery
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  quantization: null
  lora: {r: 32, alpha: 96}
  train_projector: true
data:
  train: grocery/train.jsonl
  image_options: # A small tile, for speed, which the base cannot read. The first option alone gives its own 512 pixels.
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
  global_batch_size: 8
optimizer:
  lr: 3e-4
  schedule: linear
trainer:
  max_epochs: 4
