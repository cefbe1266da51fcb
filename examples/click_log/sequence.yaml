# As spec.yaml, but a SequenceExample: the lists of ids are feature lists, and the rest is context.
name: click_log
source:
  format: tsv
  path: clicks.tsv
  columns:
    - image_name
    - site
    - {name: idl4w_feature, width: 4}
    - title
    - {name: inception_feature, width: 6}
    - query
  lists: {query: "$*$"}
vocabularies:
  words: {tokenizer: words}
steps:
  - explode: query
  - filter: query != 'noclickquery'
  - derive:
      text_str: format('{} {} {}', query, title, site)
  - tokenize: {from: text_str, to: text, vocabulary: words, min_length: 1}
features:
  image_name: string
  text_str: string
  idl4w_feature: {type: float32, shape: [4]}
  inception_feature: {type: float32, shape: [6]}
feature_lists:
  text: int64
