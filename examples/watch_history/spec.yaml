# Ratings grouped into each user's history, in time order.
name: watch_history
source:
  format: csv
  path: ratings.csv
  types: {time: int64}
steps:
  - group: {by: user_id, order_by: time}  # Add `last: 200` to keep only the latest.
features:
  user_id: int64
feature_lists:
  movie_ids: {type: int64, from: movie_id}
