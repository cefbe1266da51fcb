# Captions in the COCO format with their images: a record for each caption.
name: image_captions
source:
  format: json
  path: captions.json
  at: annotations
vocabularies:
  words: {tokenizer: words, lowercase: true}
steps:
  - join:
      source: {format: json, path: captions.json, at: images}
      key: {image_id: id}
  - tokenize: {from: caption, to: caption_ids, vocabulary: words, start: true, end: true}
  - load: {from: file_name, to: image, as: image, root: images, encode: jpeg}
features:
  image/data: {type: bytes, from: image}
feature_lists:
  image/caption_ids: {type: int64, from: caption_ids}
