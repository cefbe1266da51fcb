# Queries and page titles in lower case, where a column that is of no use falls back to another.
name: page_titles
source:
  format: tsv
  path: pages.tsv
  columns: [image_name, url, query, second_query, ct0, title, real_title]
vocabularies:
  words: {tokenizer: whitespace, file: words.txt, unknown: drop}
steps:
  - derive:
      text_str: lower(if(query ILIKE 'http://%', second_query, query))
      real_title_str: lower(real_title)
      title_str: if(trim(title) = '', real_title_str, lower(title))
      ct0_str: lower(ct0)
  - tokenize: {from: text_str, to: text, vocabulary: words, min_length: 1}
  - tokenize: {from: ct0_str, to: ct0, vocabulary: words}
  - tokenize: {from: title_str, to: title, vocabulary: words}
  - tokenize: {from: real_title_str, to: real_title, vocabulary: words}
  - derive:
      ct0_str: if(len(ct0) = 0, real_title_str, ct0_str)
      ct0: if(len(ct0) = 0, real_title, ct0)
features:
  image_name: string
  url: string
  text_str: string
  ct0_str: string
  title_str: string
  real_title_str: string
  text: {type: int64, shape: [-1]}
  ct0: {type: int64, shape: [-1], vocabulary: words}
  title: {type: int64, shape: [-1]}
  real_title: {type: int64, shape: [-1]}
