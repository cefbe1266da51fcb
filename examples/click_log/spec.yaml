# A wide click log with two runs of float columns: a record for each clicked query, with a text made of several columns.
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
  text: {type: int64, shape: [-1]}
