# A folder of images for each class. Every image becomes an RGB JPEG; labels are numbered in alphabetical order.
name: image_folder
source:
  format: files
  path: images/*/*
vocabularies:
  classes: {}
steps:
  - load: {from: path, to: image, as: image, encode: jpeg}  # Add `resize: [224, 224]` for one size.
  - lookup: {from: folder, to: label, vocabulary: classes}
features:
  image: bytes
  label: int64
