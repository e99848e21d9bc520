# @package _global_
# The model on which toolkits are compared for speed: 11.7M parameters on Multi30k.
defaults:
  - override /optimizer: adamw
  - override /model: gru
  - override /attention: general
  - override /data: multi30k

model:
  hidden_size: 512
  embedding_size: 256
  shortcut: false
  input_feeding: true
  tie_embeddings: false
  layer_norm: false
  dropout: 0.3
  label_smoothing: 0.1
  subword_dropout: 0.0

tokenizer:
  vocab_size: 8000
  joint: true

data:
  batch_tokens: 2070

optimizer:
  lr: 0.001
  betas: [0.9, 0.999]
  weight_decay: 0.0

schedule:
  warmup_steps: 0
  decay: 0.0

trainer:
  max_epochs: 5
