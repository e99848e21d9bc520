# @package _global_
task:
  _target_: seqlab.tasks.seq2seq.Translation
  name: seq2seq
  metrics: [bleu, chrf, loss]
  max_output: null # tokens; by default, in proportion to the source's length
  feedback: previous
