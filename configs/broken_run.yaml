model:
  fault: no-mask  # examples/broken_run.py lists the others
data:
  rows: 8
trainer:
  max_steps: 1
  limit_val_batches: 0
  log_every_n_steps: 10
  devices: 1
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
