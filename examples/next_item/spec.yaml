# Histories for next-item prediction: the last item is held out, and each step has a random item as a negative sample.
name: next_item
seed: 7
source:
  format: csv
  path: ratings.csv
  types: {user_id: int64, time: int64}
vocabularies:
  movies: {}
steps:
  - lookup: {from: movie_id, to: item, vocabulary: movies}
  - group: {by: user_id, order_by: time}
  - filter: len(item) >= 2
  - derive:
      last: item[-1]
      hist: item[:-2]  # A slice includes its end, so this drops one item.
      sl: len(hist)
      sub_sample: "[floor(draw(user_id, step) * vocabulary_size('movies'))::BIGINT FOR step IN range(sl)]"
      mask: "[if(list_contains(hist, sample), 0, 1) FOR sample IN sub_sample]"
features:
  uid: {type: int64, from: user_id}
  sl: int64
  last: {type: int64, vocabulary: movies}
feature_lists:
  hist: {type: int64, vocabulary: movies}
  sub_sample: {type: int64, vocabulary: movies}
  mask: int64
