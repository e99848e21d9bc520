_target_: seqlab.training.schedules.Constant
