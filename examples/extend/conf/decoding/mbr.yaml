_target_: mine.MinimumBayesRisk
samples: 8
temperature: 0.7
