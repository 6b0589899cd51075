zero:
  stage: 2
  precision: fp32       # bf16 is the better choice on a GPU
  max_norm: 1.0
checkpoint:
  directory: checkpoints
  writer: decoupled
  keep_last: 2
  every_steps: 10
  save_on_signal: true
train:                  # not zero-ckpt's: finetune.py reads this section itself
  model: distilbert/distilgpt2
  steps: 100
  global_batch_size: 6
  sequence_length: 64
  learning_rate: 1.0e-4
