# A parallel corpus in two files, where line N of one translates line N of the other.
name: translation
source:
  format: lines
  path: corpus.{column}
  columns: [en, de]
vocabularies:
  en: {tokenizer: words, lowercase: true}
  de: {tokenizer: words, lowercase: true}
steps:
  - tokenize: {from: en, to: source, vocabulary: en, min_length: 1}
  - tokenize: {from: de, to: target, vocabulary: de, min_length: 1, start: true, end: true}
  - derive: {length: len(source)}
features:
  length: int64
feature_lists:
  source: int64
  target: int64
