# Llama2Vec: adapt a language model to make retrieval embeddings.
# The bundled rows are a model-written sample of the shape. Point data.train at a corpus.
output_dir: runs/llama2vec
objective: llama2vec
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M
  quantization: nf4
  lora: {r: 64, alpha: 16, dropout: 0.1}
data:
  train: configs/data/llama2vec_sample.jsonl
  val_size: 0.1
  cutoff_len: 512
  remove_stop_words: true
  global_batch_size: 8
optimizer:
  lr: 1e-3
