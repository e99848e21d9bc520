name: tune
description: A Bayesian search for the learning rate, dropout and width.
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: bayes
run_cap: 24
early_terminate: {type: hyperband, min_iter: 2, eta: 2}
parameters:
  optimizer.lr: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  model.dropout: {distribution: q_uniform, min: 0.0, max: 0.4, q: 0.05}
  model.hidden_size: {values: [128, 256, 384]}
