# The second stage after Llama2Vec: learn from queries to find their passages.
# after: llama2vec
# The bundled rows are a model-written sample of the shape. Point data.train at your own.
output_dir: runs/retriever
objective: {name: contrastive, temperature: 0.02, negatives: 7}
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  quantization: nf4
  adapter: {name_or_path: runs/llama2vec/adapter} # with its prompts and its pooling
  lora: {dropout: 0.1}
data:
  train: configs/data/retriever_sample.jsonl
  val_size: 0.2
  cutoff_len: 160
  global_batch_size: 16
optimizer:
  lr: 3e-4
  warmup_ratio: 0.1
trainer:
  max_epochs: 3
