# Chinese and English text side by side, with the text kept beside its ids. Empty and garbled rows are dropped.
# To pad as well as truncate, add `pad: true` to each `tokenize`.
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
  input_text: {type: int64, shape: [-1]}
  text: {type: int64, shape: [-1]}
