# @package _global_
# HCL with each head alone, and with all heads but one, on any data set and model.
variant:
  hcl: {ablate_layers: true}
