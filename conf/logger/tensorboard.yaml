_target_: seqlab.training.loggers.tensorboard.TensorBoardLogger
log_text: true
