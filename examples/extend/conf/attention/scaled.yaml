_target_: mine.ScaledDot
