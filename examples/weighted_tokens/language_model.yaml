# The same text for a language model: the label is the next token, and the last step has no weight.
name: language_model
source:
  format: tsv
  path: reviews.tsv
  types: {class: int64}
vocabularies:
  words: {tokenizer: words, lowercase: true}
steps:
  - tokenize: {from: text, to: token_id, vocabulary: words, end: true}
  - derive:
      label: token_id[2:] || [0]
      weight: "[1 FOR id IN token_id[2:]] || [0]"
feature_lists:
  token_id: int64
  label: {type: int64, vocabulary: words}
  weight: float32
