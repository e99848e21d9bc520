# @package _global_
defaults:
  - override /optimizer: adamw

task:
  _target_: seqlab.tasks.labelling.Classification
  name: classify
  metrics: [accuracy, f1, loss]
  pooling: final

model:
  embedding_size: 128

data:
  batch_tokens: 2048
  max_length: 16384
