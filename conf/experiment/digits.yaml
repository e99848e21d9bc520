# @package _global_
# Many to one from vectors: an 8 by 8 image, read a row at a time.
defaults:
  - override /task: classify
  - override /data: files

data:
  input: vectors
  frame_size: 8
  batch_tokens: 256

model:
  hidden_size: 128
  embedding_size: 64

early_stopping:
  patience: null

schedule:
  decay: 0.6

trainer:
  max_epochs: 30
