algorithm: bpe
