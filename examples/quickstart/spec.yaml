# English-Chinese sentence pairs for a translation model: two vocabularies, two splits, shuffled.
#   recordmill build examples/quickstart/spec.yaml --output output/quickstart
name: quickstart
source:
  format: tsv
  path: pairs.tsv
  columns: [english, chinese]
vocabularies:
  en: {tokenizer: words, lowercase: true}
  zh: {tokenizer: jieba, unknown: characters}
steps:
  - tokenize: {from: english, to: source, vocabulary: en, max_length: 50}
  - tokenize: {from: chinese, to: target, vocabulary: zh, max_length: 50, start: true, end: true}
  - derive: {length: len(source)}
features:
  length: int64
feature_lists:
  source: int64
  target: int64
splits: {fractions: {train: 0.8, validation: 0.2}, key: english}
output: {shuffle: true}
