# Dhar's baseline: Network in Network with ordinary convolutions.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: nin_cnn
    lr: 0.003
