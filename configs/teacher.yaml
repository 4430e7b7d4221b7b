# Tune a larger model on sums and differences, for the distill preset.
# A program drew the rows.
output_dir: runs/teacher
model:
  name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
  quantization: nf4
data:
  train: configs/data/sums_train.jsonl
  val: configs/data/sums_val.jsonl
  system_prompt: Answer.
