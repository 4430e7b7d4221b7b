# Sort a bank's customer messages into 77 intents, from a CSV.
# The data and its label names are PolyAI's Banking77 (Casanueva et al. 2020, CC BY 4.0).
# Get banking77_train.csv as docs/tutorial.md says.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  quantization: nf4
  lora: {r: 32, alpha: 32}
tokenizer: # The message, a new line and the label. Every further token of a prompt would be paid for in each row.
  chat_template: "{% for m in messages %}{{ m.content }}{{ '\\n' if m.role == 'user' else eos_token }}{% endfor %}"
data:
  train: banking77_train.csv
  columns: {prompt: text, response: category}
  val_size: 200
  global_batch_size: 32
optimizer:
  lr: 1e-3
  schedule: linear
checkpoint:
  every: 100
trainer:
  max_epochs: 4
