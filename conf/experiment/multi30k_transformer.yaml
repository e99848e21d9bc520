# @package _global_
# A small Transformer for translation, on some tens of thousands of pairs.
defaults:
  - override /model: transformer
  - override /data: multi30k

model:
  hidden_size: 192
  embedding_size: 192
  dropout: 0.15
  subword_dropout: 0.0

tokenizer:
  vocab_size: 4000

data:
  batch_tokens: 2048

optimizer:
  lr: 0.007
  weight_decay: 0.1

schedule:
  decay: 0.6

trainer:
  max_epochs: 9
  val_check_interval: 600
