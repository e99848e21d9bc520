# @package _global_
# A character language model for about a megabyte of text.
defaults:
  - override /task: lm
  - override /data: shakespeare

model:
  hidden_size: 512
  dropout: 0.15

optimizer:
  lr: 0.005
  weight_decay: 0.2

schedule:
  decay: 0.6

trainer:
  max_epochs: 12
