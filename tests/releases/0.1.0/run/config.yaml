model:
  name_or_path: /tmp/ltune-release/base
  revision: main
  code_revision: null
  config_name_or_path: null
  from_scratch: false
  trust_remote_code: false
  cache_dir: null
  dtype: auto
  attention: auto
  gradient_checkpointing: auto
  quantization:
    type: nf4
    double_quant: false
    compute_dtype: auto
  lora:
    r: 2
    alpha: 8
    dropout: 0.0
    target_modules: all-linear
    modules_to_save: []
    bias: none
    use_rslora: false
    use_dora: false
  adapter: null
  speed:
    flatten: auto
    share_prefixes: auto
    fused_loss: auto
    fused_lora: auto
    compile: auto
data:
  train: /tmp/ltune-release/train.jsonl
  val: null
  val_size: 2
  columns: null
  system_prompt: Add.
  cutoff_len: 2048
  truncation: right
  train_on: responses
  packing: false
  global_batch_size: 4
  micro_batch_tokens: auto
  micro_batch_size: null
  shuffle: true
  seed: null
  max_train_examples: null
  max_val_examples: null
  streaming: false
  shuffle_buffer: 2048
  on_error: fail
  remove_stop_words: false
  preprocessing_workers: null
  cache_dir: null
tokenizer:
  name_or_path: null
  use_fast: true
  chat_template: null
  chat_template_kwargs: {}
  template_date: null
  pad_token: null
  padding_side: right
  add_tokens: []
objective: next_token
optimizer:
  name: adamw
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  schedule: cosine
  schedule_kwargs: {}
  warmup_ratio: 0.03
  warmup_steps: null
  lora_plus_ratio: null
checkpoint:
  every: 4
  keep: 2
export:
  weights: last
  merge: false
  repo_id: null
  private: true
  readme: null
output_dir: /tmp/ltune-release/run
seed_everything: 42
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  logger: false
  fast_dev_run: false
  max_epochs: 2
  max_steps: -1
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
