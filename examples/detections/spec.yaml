# A detector's results as JSON lines, each with the image that it names.
name: detections
source:
  format: jsonl
  path: detections.jsonl
vocabularies:
  classes: {}
steps:
  - load: {from: image, to: pixels, as: image, root: images, encode: jpeg, exif: apply}
  - derive:
      names: "[found.class FOR found IN objects]"
      scores: "[found.score FOR found IN objects]"
  - lookup: {from: names, to: classes, vocabulary: classes}
features:
  image/data: {type: bytes, from: pixels}
  image/name: {type: string, from: image}
feature_lists:
  classes: int64
  scores: float32
