# A sentence a line, between start and end tokens, with its keywords: the words that are not in a stop list.
name: sentences
source:
  format: lines
  path: sentences.txt
vocabularies:
  words: {tokenizer: whitespace, lowercase: true}
steps:
  - tokenize: {from: text, to: sentence, vocabulary: words, start: true, end: true}
  - derive:
      keywords: >-
        [word FOR word IN regexp_extract_all(lower(text), '\S+')
         IF word NOT IN ('a', 'the', 'is', 'it', 'in', 'on', 'of', 'and')]
  - lookup: {from: keywords, to: key, vocabulary: words}
feature_lists:
  sentence: int64
  key: int64
