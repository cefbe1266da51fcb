# Pickle files that each hold four `pickle.dump` calls, one for each column. Every file becomes one shard.
name: bert_pickle
source:
  format: pickle
  path: parts/*.pkl
  columns: [feature0, feature1, feature2, feature3]
features:
  feature0: {type: int64, shape: [-1]}  # Token ids.
  feature1: int64
  feature2: int64
  feature3: int64
output: {shards: per_file}
