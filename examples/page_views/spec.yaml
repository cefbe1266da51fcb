# A folder of logs for each day. A build keeps the last thirty days, and converts only those that are new.
name: page_views
source:
  format: csv
  path: logs/*/*.csv
  last: {folders: 30}
vocabularies:
  pages: {stable: true}
steps:
  - lookup: {from: page, to: page, vocabulary: pages}
features: {page: int64, seconds: float32}
output: {incremental: folder}
checks: {max_new_drift: {seconds: 0.3}}
