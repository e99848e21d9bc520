# Keeps the three checkpoints with the lowest validation loss, for an ensemble.
top_3:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  monitor: val/loss
  save_top_k: 3
  save_weights_only: true
