# @package _global_
defaults:
  - override /optimizer: adamw
  - override /attention: none
  - override /tokenizer: char

task:
  _target_: seqlab.tasks.labelling.Tagging
  name: tag
  metrics: [accuracy, f1, loss]

model:
  embedding_size: 128

data:
  batch_tokens: 512
  max_length: 2048
