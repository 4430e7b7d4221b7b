# Pretrain a small Llama from random weights, on a packed stream of mixed text.
output_dir: runs/pretrain
model:
  name_or_path: configs/data/small_llama.json
  from_scratch: true
  quantization: null
  lora: null
tokenizer:
  name_or_path: HuggingFaceTB/SmolLM2-135M # the vocabulary size follows it
data:
  on_error: skip # a public set this large has a few broken rows; they are counted
  train:
    - {path: HuggingFaceFW/fineweb-edu, subset: sample-10BT, columns: {text: text}}
    - {path: wikimedia/wikipedia, subset: 20231101.en, columns: {text: text}}
  streaming: true
  packing: true
  cutoff_len: 2048
  global_batch_size: 32
optimizer:
  lr: 3e-4
  betas: [0.9, 0.95]
  weight_decay: 0.01
  warmup_steps: 512
  warmup_from_zero: true # as in transformers
checkpoint:
  every: 1000
trainer:
  max_steps: 20000
