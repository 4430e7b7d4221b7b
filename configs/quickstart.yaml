# Teach a small model to route support messages, in a few minutes on a CPU.
# The messages and their labels are model-written.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: configs/data/quickstart_train.jsonl
  val: configs/data/quickstart_val.jsonl
  system_prompt: "Name the team for the customer's message: account, billing, shipping or technical."
  global_batch_size: 8
optimizer:
  lr: 1e-3
trainer:
  max_epochs: 3
