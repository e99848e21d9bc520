# @package _global_
defaults:
  - override /optimizer: adamw
  - override /model: lstm
  - override /attention: none
  - override /decoding: sample
  - override /tokenizer: char

task:
  _target_: seqlab.tasks.lm.LanguageModelling
  name: lm
  metrics: [bpc, loss]
  max_output: 200
  window: 64

model:
  embedding_size: 64
  bidirectional: false
  dropout: 0.1
  label_smoothing: 0.0

data:
  batch_tokens: 2048
