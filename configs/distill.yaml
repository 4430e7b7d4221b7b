# A small model learns from the teacher preset's, in a few minutes on a CPU.
# after: teacher
output_dir: runs/student
objective: {name: distill, teacher: runs/teacher, beta: 0, on_policy: 0}
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: configs/data/sums_train.jsonl
  val: configs/data/sums_val.jsonl
  system_prompt: Answer.
trainer:
  max_epochs: 2
