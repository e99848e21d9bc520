_target_: seqlab.nn.attention.General
