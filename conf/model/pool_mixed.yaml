# Kumar's baseline with max or average pooling at random.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: pool_mixed
    lr: 0.002
