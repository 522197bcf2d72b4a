name: custom
path: ???
label_column: null
columns: null
group_column: null
split_column: null
image_directory: null
test_fraction: 0.2
max_gb: 4
word2vec:
  min_count: 2
