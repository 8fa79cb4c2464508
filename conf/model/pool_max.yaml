# Kumar's baseline with max pooling.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: pool_max
    lr: 0.002
