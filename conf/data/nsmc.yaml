# Naver sentiment movie corpus (Lucy Park; CC0), for task=classify.
defaults:
  - hub
  - _self_

path: e9t/nsmc
revision: refs/convert/parquet
source: document
target: label
