# @package _global_
# One to many: from a label, such as a language, to a name spelt in characters.
defaults:
  - override /optimizer: adamw
  - override /attention: none
  - override /decoding: sample
  - override /tokenizer: char
  - override /data: files

task:
  monitor: loss

data:
  input: label
  batch_tokens: 1024

model:
  shortcut: true
  hidden_size: 192
  embedding_size: 64
  dropout: 0.1
  label_smoothing: 0.0

optimizer:
  lr: 0.004

schedule:
  decay: 0.6

trainer:
  max_epochs: 8
