name: teacher_forcing
description: Does it help to train on the model's own predictions, from the start or gradually?
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  teacher_forcing: {values: [constant, linear]}
  teacher_forcing.ratio: {values: [1.0, 0.75, 0.5]}
