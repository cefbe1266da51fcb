# As spec.yaml, but a SequenceExample: the lists of ids are feature lists, and the rest is context.
name: text_pairs
source:
  format: tsv
  path: pairs.tsv
  columns: [input_text_str, text_str]
vocabularies:
  zh: {tokenizer: jieba, min_count: 2}
  en: {tokenizer: words, lowercase: true, min_count: 2}
steps:
  # Text that is mostly unknown tokens counts as garbled.
  - tokenize: {from: input_text_str, to: input_text, vocabulary: zh, max_length: 6, min_length: 1, max_unknown: 0.5}
  - tokenize: {from: text_str, to: text, vocabulary: en, max_length: 6, min_length: 1, max_unknown: 0.5}
features:
  input_text_str: string
  text_str: string
feature_lists:
  input_text: int64
  text: int64
