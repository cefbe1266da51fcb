# Speech as frames of 39 numbers in .npy files, with the phones that are spoken.
name: speech_frames
source:
  format: tsv
  path: utterances.tsv
  lists: {phones: " "}
steps:
  - load: {from: file, to: inputs, as: npy, root: frames}
feature_lists:
  inputs: {type: float32, shape: [39]}
  labels: {type: string, from: phones}
