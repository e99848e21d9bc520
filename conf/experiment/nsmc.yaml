# @package _global_
# Sentiment of Korean film reviews.
defaults:
  - override /task: classify
  - override /model: lstm
  - override /attention: none
  - override /tokenizer: char
  - override /data: nsmc

task:
  pooling: max

model:
  hidden_size: 256
  embedding_size: 96
  dropout: 0.2

optimizer:
  weight_decay: 0.1

data:
  batch_tokens: 4096

schedule:
  decay: 0.6

trainer:
  max_epochs: 4
