_target_: seqlab.search.beam.Beam
beam_size: 5
n_best: 1
alpha: 1.0
stop: ahead
finished: null
no_repeat_ngram: 0
