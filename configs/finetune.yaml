model: {pretrained: &model distilbert/distilgpt2, lr: 5.0e-5}
data: {tokenizer: *model, length: 128, rows: 4}
trainer:
  max_steps: 40
  val_check_interval: 20
  limit_val_batches: 4
  log_every_n_steps: 5
  devices: 1
  enable_checkpointing: false
  callbacks:
    - class_path: ppl_callbacks.StepZeroCheck
      init_args: {tokenizer: *model, weights: pretrained}
    - class_path: ppl_callbacks.PerplexityMonitor
      init_args: {tokenizer: *model, show_tokens: 4}  # this sends four rows of the text to W&B
    - class_path: ppl_callbacks.PerplexityAlarms
      init_args: {stop_on: [overfit, non-finite]}
  logger:
    class_path: WandbLogger
    init_args: {project: ppl-callbacks, save_dir: runs}
