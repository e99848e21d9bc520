# @package _global_
# SCAN: commands to actions.
defaults:
  - override /model: lstm
  - override /tokenizer: word
  - override /data: files

task:
  monitor: exact_match

model:
  shortcut: true
  hidden_size: 128
  embedding_size: 64
  dropout: 0.0

data:
  batch_tokens: 1024

optimizer:
  lr: 0.004
  weight_decay: 0.05

schedule:
  decay: 0.6

trainer:
  max_steps: 2000
  val_check_interval: 500
