# A short supervised start on sums and differences, for the grpo preset.
# A program drew the rows.
output_dir: runs/sums
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: configs/data/sums_train.jsonl
  val: configs/data/sums_val.jsonl
  system_prompt: Answer.
trainer:
  max_steps: 4
