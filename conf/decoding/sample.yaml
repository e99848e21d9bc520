_target_: seqlab.search.sample.Sample
temperature: 1.0
top_k: 0
top_p: 1.0
n_best: 1
alpha: 1.0
no_repeat_ngram: 0
