_target_: seqlab.search.beam.Greedy
alpha: 1.0
no_repeat_ngram: 0
