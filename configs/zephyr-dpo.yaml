# Both stages of Zephyr: the zephyr preset, then DPO from its adapter.
# after: zephyr
output_dir: runs/zephyr-7b-dpo-qlora
objective: {name: dpo, beta: 0.01}
model:
  name_or_path: mistralai/Mistral-7B-v0.1
  quantization: nf4
  adapter: runs/zephyr-7b-sft-qlora # it goes on training, and as it is now it is the reference
data:
  on_error: skip # a public set this large has a few broken rows; they are counted
  train: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
  val: {path: HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  cutoff_len: 1024
  truncation: left
  global_batch_size: 16
optimizer:
  lr: 5e-6
  schedule: cosine
  warmup_ratio: 0.1
  warmup_from_zero: true # as in transformers
checkpoint:
  every: 100
