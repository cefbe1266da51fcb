# An image's vector with its input texts and captions, lists joined by U+0001: a record for each text and caption.
name: image_vectors
source:
  format: tsv
  path: images.tsv
  columns: [image_name, input_text_str, text_str, image_feature]
  lists: {input_text_str: "\u0001", text_str: "\u0001", image_feature: "\u0001"}
vocabularies:
  words: {tokenizer: whitespace}
steps:
  - explode: input_text_str
  - explode: text_str  # Two in a row give every combination.
  - tokenize: {from: input_text_str, to: input_text, vocabulary: words}
  - tokenize: {from: text_str, to: text, vocabulary: words, min_length: 1}
features:
  image_name: string
  input_text_str: string
  text_str: string
  image_feature: {type: float32, shape: [4]}
  input_text: {type: int64, shape: [-1]}
  text: {type: int64, shape: [-1]}
