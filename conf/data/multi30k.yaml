# Multi30k (Elliott, Frank, Sima'an and Specia, 2016), for non-commercial research and education.
defaults:
  - hub
  - _self_

path: bentrevett/multi30k
source: de
target: en
