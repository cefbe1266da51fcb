# JPEGs that are URL-encoded inside a TSV, joined by name to their captions: a record for each caption.
name: inline_images
source:
  format: tsv
  path: images.tsv
  columns: [image_name, encoded]
vocabularies:
  words: {tokenizer: whitespace}
steps:
  - derive: {image_data: url_decode_bytes(encoded)}
  - join:
      source: {format: tsv, path: captions.tsv, columns: [image_name, text_str]}
      key: image_name
      how: inner  # An image without a caption gives no record.
  - tokenize: {from: text_str, to: text, vocabulary: words, min_length: 1}
features:
  image_name: string
  text_str: string
  image_data: bytes
  text: {type: int64, shape: [-1]}
