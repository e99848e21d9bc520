# seqlab: --tuned optimizer.lr
# With the line above, `seqlab sweep` tries the rates on the first seed and gives the other seeds to
# each design's best. A W&B agent runs the whole grid, for `seqlab compare --tuned optimizer.lr`.
name: cell_attention_tuned
description: Which cell and which attention score are best, each at its own best learning rate?
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  model: {values: [rnn, lstm, gru]}
  attention: {values: [none, dot, general, concat]}
  optimizer.lr: {values: [0.0015, 0.003, 0.006, 0.012]}
