_target_: seqlab.training.schedules.InverseSqrt
