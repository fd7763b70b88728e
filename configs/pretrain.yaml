trainer:
  max_steps: 1200
  val_check_interval: 100
  check_val_every_n_epoch: null
  log_every_n_steps: 20
  devices: 1
  enable_checkpointing: false
  enable_model_summary: false
  callbacks:
    - class_path: ppl_callbacks.StepZeroCheck
      init_args:
        tokenizer: &bytes {class_path: transformers.ByT5Tokenizer, init_args: {extra_ids: 0}}
    - class_path: ppl_callbacks.PerplexityMonitor
      init_args: {tokenizer: *bytes, baselines: true}
    - class_path: ppl_callbacks.PerplexityAlarms
    - class_path: TQDMProgressBar
  logger:
    - class_path: WandbLogger
      init_args: {project: ppl-callbacks, save_dir: runs}
    - class_path: CSVLogger  # for the picture
      init_args: {save_dir: runs, name: demo}
