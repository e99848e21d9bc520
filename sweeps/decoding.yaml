name: decoding
description: How much do the decoding strategy and the beam size matter?
program: seqlab
command: ["${env}", "${interpreter}", "-m", "${program}", train, "${args_no_hyphens}"]
metric: {name: val/bleu, goal: maximize}
method: grid
parameters:
  seed: {values: [0, 1, 2]}
  decoding: {values: [beam, greedy, sample]}
  decoding.beam_size: {values: [2, 5, 10]}
