model:
  fault: no-mask  # or no-shift, two-shifts, softmax, view, summed, wide-head, wrong-ids
trainer:
  max_steps: 1
  limit_val_batches: 0
  devices: 1
  logger: false
  enable_checkpointing: false
  enable_model_summary: false
  enable_progress_bar: false
  callbacks:
    - class_path: ppl_callbacks.StepZeroCheck
      init_args:
        tokenizer: {class_path: transformers.ByT5Tokenizer, init_args: {extra_ids: 0}}
