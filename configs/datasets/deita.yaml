# Deita: 10,000 selected conversations.
model:
  name_or_path: TinyLlama/TinyLlama-1.1B-intermediate-step-1431k-3T
data:
  on_error: skip # a public set this large has a few broken rows; they are counted
  train: {path: HuggingFaceH4/deita-10k-v0-sft, split: train_sft}
  val: {path: HuggingFaceH4/deita-10k-v0-sft, split: test_sft}
  max_val_examples: 500
