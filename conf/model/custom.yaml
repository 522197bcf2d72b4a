# Any other key, such as `+model.width=64`, is an argument of the target.
name: null
_target_: ???
hidden_layers: auto
fast_paths: []
