trainer:
  max_epochs: 1
  log_every_n_steps: 10
  devices: 1
  enable_checkpointing: false
  logger: false
  callbacks:
    - class_path: ppl_callbacks.StepZeroCheck
    - class_path: ppl_callbacks.PerplexityMonitor
