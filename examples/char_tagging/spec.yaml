# CoNLL sentences for a tagger that also sees each token's characters and the shape of its capitals.
name: char_tagging
source:
  format: conll
  path: sentences.conll
  columns: [word, tag]
vocabularies:
  words: {tokenizer: none, lowercase: true, digits: zero}
  characters: {tokenizer: characters}
  shapes: {tokens: [AA, Aa, aAa, a]}
  tags: {}
steps:
  - derive:
      shape: >-
        [CASE WHEN w = lower(w) THEN 'a' WHEN w = upper(w) THEN 'AA' WHEN w[1] != lower(w[1]) THEN 'Aa' ELSE 'aAa' END
         FOR w IN word]
  - lookup: {from: tag, to: labels, vocabulary: tags}
  - lookup: {from: word, to: tokens, vocabulary: words}
  - lookup: {from: shape, to: shapes, vocabulary: shapes}
  - tokenize: {from: word, to: spellings, vocabulary: characters}  # A list of ids for each word.
  - derive:
      chars: flatten(spellings)
      tok_len: "[len(ids) FOR ids IN spellings]"
      seq_len: "[len(tokens)]"
feature_lists:
  labels: int64
  tokens: int64
  shapes: int64
  chars: {type: int64, vocabulary: characters}
  seq_len: int64
  tok_len: int64
