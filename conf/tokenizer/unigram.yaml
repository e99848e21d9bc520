algorithm: unigram
