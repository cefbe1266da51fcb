# Labelled text for a recurrent classifier: only the last step, the end token, has the class and a weight.
name: weighted_tokens
source:
  format: tsv
  path: reviews.tsv
  types: {class: int64}
vocabularies:
  words: {tokenizer: words, lowercase: true}
steps:
  - tokenize: {from: text, to: token_id, vocabulary: words, end: true}
  - derive:
      label: "[0 FOR id IN token_id[2:]] || [class]"
      weight: "[0 FOR id IN token_id[2:]] || [1]"
feature_lists:
  token_id: int64
  label: int64
  weight: float32
