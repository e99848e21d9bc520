algorithm: word
vocab_size: 10000
