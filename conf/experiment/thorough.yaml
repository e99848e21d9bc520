# @package _global_
# Translation for the best score, on tens or hundreds of thousands of pairs.
defaults:
  - override /optimizer: muon
  - override /data: multi30k

model:
  hidden_size: 384
  encoder_layers: 2
  word_dropout: 0.05

tokenizer:
  vocab_size: 5000

schedule:
  usual_steps: 6000
