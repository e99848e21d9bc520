_target_: seqlab.nn.attention.Concat
inner_size: 64 # the width of the tanh layer; null for the hidden size
