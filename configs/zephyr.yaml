# The Alignment Handbook's Zephyr QLoRA recipe.
output_dir: runs/zephyr-7b-sft-qlora
model:
  name_or_path: mistralai/Mistral-7B-v0.1
  quantization: nf4
  lora:
    r: 16
    alpha: 16
    dropout: 0.05
    target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
tokenizer:
  chat_template: plain
data:
  on_error: skip # a public set this large has a few broken rows; they are counted
  train: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}
  val: {path: HuggingFaceH4/ultrachat_200k, split: test_sft}
  cutoff_len: 2048
  packing: true
  train_on: all
  global_batch_size: 64
optimizer:
  lr: 2e-4
  schedule: cosine
  warmup_ratio: 0.1
  warmup_from_zero: true # as in transformers
checkpoint:
  every: 100
