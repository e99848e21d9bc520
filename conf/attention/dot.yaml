_target_: seqlab.nn.attention.Dot
