cell:
  _target_: mine.MinimalGatedUnit
