# @package _global_
# A small translation model and a short budget, for comparing many designs over several seeds.
defaults:
  - override /optimizer: adamw
  - override /data: multi30k

model:
  shortcut: true
  hidden_size: 128
  embedding_size: 128
  dropout: 0.05
  subword_dropout: 0.0

tokenizer:
  vocab_size: 2000

data:
  batch_tokens: 1024

optimizer:
  lr: 0.004

schedule:
  decay: 0.6

trainer:
  max_steps: 900
  val_check_interval: 300
