# The Korean-English part of OPUS-100.
defaults:
  - hub
  - _self_

path: Helsinki-NLP/opus-100
name: en-ko
source: ko
target: en
