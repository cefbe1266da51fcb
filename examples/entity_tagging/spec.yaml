# CoNLL sentences with two tags for each token: the kind of name, and the entity that it links to.
name: entity_tagging
source:
  format: conll
  path: sentences.conll
  columns: [word, tag, entity]
vocabularies:
  words: {tokenizer: none}
  tags: {}
  entities: {}
steps:
  - lookup: {from: word, to: tokens, vocabulary: words}
  - lookup: {from: tag, to: ner_labels, vocabulary: tags}
  - lookup: {from: entity, to: entities, vocabulary: entities}
  - derive: {seq_len: len(tokens)}
features:
  seq_len: int64
feature_lists:
  tokens: int64
  ner_labels: int64
  entities: int64
