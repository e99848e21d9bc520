# Korean-English news sentences.
defaults:
  - hub
  - _self_

path: Moo/korean-parallel-corpora
source: ko
target: en
