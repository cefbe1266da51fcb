# Audio cut into segments of equal length, with a 0 or 1 for each tag. Both are stored as raw bytes.
name: audio_segments
source:
  format: csv
  path: clips.csv
  lists: {tags: "|"}
vocabularies:
  tags: {tokens: [drums, flute, loud, quiet]}
steps:
  - load: {from: file, to: samples, as: audio, root: clips, sample_rate: 8000}
  - lookup: {from: tags, to: tag_ids, vocabulary: tags}
  - derive:
      raw_segments: segments(samples, 200)  # What is left over at the end is dropped.
      raw_labels: multi_hot(tag_ids, vocabulary_size('tags'))
features:
  raw_labels: {raw: uint8, shape: [4]}
feature_lists:
  raw_segments: {raw: float32, shape: [200]}
