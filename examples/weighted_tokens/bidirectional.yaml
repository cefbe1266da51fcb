# As spec.yaml, but each step has two ids: the text forward and reversed. Both end with the end token.
name: bidirectional
source:
  format: tsv
  path: reviews.tsv
  types: {class: int64}
vocabularies:
  words: {tokenizer: words, lowercase: true}
steps:
  - tokenize: {from: text, to: forward, vocabulary: words, end: true}
  - derive:
      backward: list_reverse(forward[:-2]) || [forward[-1]]
      token_id: "[[forward[step], backward[step]] FOR step IN generate_series(1, len(forward))]"
      label: "[0 FOR id IN forward[2:]] || [class]"
      weight: "[0 FOR id IN forward[2:]] || [1]"
feature_lists:
  token_id: {type: int64, shape: [2], vocabulary: words}
  label: int64
  weight: float32
