# CoNLL sentences with a tag for each token.
name: tagging
source:
  format: conll
  path: sentences.conll
  columns: [word, tag]
vocabularies:
  words: {tokenizer: none, lowercase: true}
  tags: {}
steps:
  - lookup: {from: word, to: tokens, vocabulary: words}
  - lookup: {from: tag, to: labels, vocabulary: tags}
  - derive: {length: len(tokens)}
features:
  length: int64
feature_lists:
  tokens: int64
  labels: int64
