name: architectures
description: At equal depth and size, which cell is best, and does a Transformer beat it?
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  model: {values: [gru, lstm, min_gru, slstm, transformer]}
  model.num_layers: {value: 2}
  match_parameters: {value: 400000}
