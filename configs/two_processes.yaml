trainer:
  accelerator: cpu
  strategy: ddp
  devices: 2
  max_epochs: 2
  log_every_n_steps: 10
  enable_checkpointing: false
  callbacks:
    - class_path: ppl_callbacks.StepZeroCheck
    - class_path: ppl_callbacks.PerplexityMonitor
    - class_path: ppl_callbacks.PerplexityAlarms
  logger:
    class_path: WandbLogger
    init_args: {project: ppl-callbacks, save_dir: runs}
