# A CSV whose cells hold lists, as an Example with numbers, strings and lists of each.
name: movie_profile
source:
  format: csv
  path: profiles.csv
  lists: {Movie: "|", Movie Ratings: "|"}
features:
  Age: int64
  Movie: {type: string, shape: [-1]}
  Movie Ratings: {type: float32, shape: [-1]}
  Suggestion: string
  Suggestion Purchased: float32
  Purchase Price: float32
