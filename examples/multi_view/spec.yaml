# The frames of a task as two cameras saw it. Loading a list of names gives a list of images.
name: multi_view
source:
  format: jsonl
  path: tasks.jsonl
steps:
  - require: len(front) = len(side)
  - load: {from: front, to: view0, as: image, root: frames, encode: jpeg}
  - load: {from: side, to: view1, as: image, root: frames, encode: jpeg}
  - derive: {len: len(view0)}
features:
  task: string
  len: int64
feature_lists:
  view0: bytes
  view1: bytes
checks: {max_rejected: 1}  # In the sample, one task has views of unequal length.
