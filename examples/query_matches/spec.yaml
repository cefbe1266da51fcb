# A query and the texts that match it, joined by U+0001: a record for each pair.
name: query_matches
source:
  format: tsv
  path: matches.tsv
  columns: [ltext_str, rtext_str]
  lists: {rtext_str: "\u0001"}
vocabularies:
  words: {tokenizer: whitespace}
steps:
  - tokenize: {from: ltext_str, to: ltext, vocabulary: words}
  - explode: rtext_str
  - tokenize: {from: rtext_str, to: rtext, vocabulary: words, min_length: 1}
features:
  ltext_str: string
  rtext_str: string
  ltext: {type: int64, shape: [-1]}
  rtext: {type: int64, shape: [-1]}
checks: {max_rejected: 2}  # A line without exactly one tab is rejected. The sample has two.
