# Messages in classes of very different sizes. Each class is split 80 to 20, and only the training split is balanced.
name: balanced_classes
source: {format: csv, path: messages.csv}
vocabularies:
  words: {tokenizer: words, lowercase: true}
  kinds: {}
steps:
  - tokenize: {from: text, to: tokens, vocabulary: words}
  - lookup: {from: kind, to: label, vocabulary: kinds}
  - resample: {by: kind, shares: equal, total: 72}
features:
  tokens: {type: int64, shape: [-1]}
  label: int64
splits: {fractions: {train: 0.8, test: 0.2}, stratify: kind}
output: {shuffle: true}
checks: {max_skew: {label: 0.35}}
