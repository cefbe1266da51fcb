# The records of video_features, averaged over the whole video and over each half. Each of the three is a split.
name: video_means
source:
  format: tfrecord
  path: videos.tfrecord
  decode:
    rgb: {quantize: [-2, 2]}
    audio: {quantize: [-2, 2]}
steps:
  - derive:
      half: len(rgb) // 2
      part: "['train', 'first_half', 'second_half']"
      mean_rgb: "[mean_vector(rgb), mean_vector(rgb[:half]), mean_vector(rgb[half + 1:])]"
      mean_audio: "[mean_vector(audio), mean_vector(audio[:half]), mean_vector(audio[half + 1:])]"
  - explode: [part, mean_rgb, mean_audio]  # Side by side: three rows.
features:
  video_id: string
  labels: {type: int64, shape: [-1]}
  mean_rgb: {type: float32, shape: [1024]}
  mean_audio: {type: float32, shape: [128]}
splits: {column: part, names: [train, first_half, second_half]}
