name: cell_attention
description: Which cell and which attention score are best?
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  model: {values: [rnn, lstm, gru]}
  attention: {values: [none, dot, general, concat]}
