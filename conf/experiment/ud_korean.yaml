# @package _global_
# Part-of-speech tagging from characters. Give CoNLL-U files as data.train, data.val and data.test.
defaults:
  - override /task: tag
  - override /model: lstm
  - override /data: files

model:
  hidden_size: 256
  num_layers: 2
  dropout: 0.3

schedule:
  decay: 0.6

trainer:
  max_epochs: 12
