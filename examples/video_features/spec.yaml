# Embeddings of video frames in the YouTube-8M layout: each frame is a byte string of quantized numbers.
name: video_features
source:
  format: csv
  path: videos.csv
  lists: {labels: " "}
steps:
  - derive:
      rgb_file: video_id || '.rgb.npy'
      audio_file: video_id || '.audio.npy'
  - load: {from: rgb_file, to: rgb, as: npy, root: embeddings}
  - load: {from: audio_file, to: audio, as: npy, root: embeddings}
features:
  video_id: string
  labels: {type: int64, shape: [-1]}
feature_lists:
  rgb: {quantize: [-2, 2], shape: [1024]}
  audio: {quantize: [-2, 2], shape: [128]}
