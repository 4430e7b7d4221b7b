# Learn arithmetic from a reward, after the sums preset, in a few minutes on a CPU.
# after: sums
output_dir: runs/grpo
objective: {name: grpo, rewards: [final_number], samples: 8, max_new_tokens: 6}
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
  adapter: runs/sums # rewards teach only a model that is sometimes right
data:
  train: configs/data/sums_train.jsonl
  val: configs/data/sums_val.jsonl
  system_prompt: Answer.
