# Kumar's baseline with average pooling.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: pool_avg
    lr: 0.002
