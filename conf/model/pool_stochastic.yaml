# Kumar's baseline with stochastic pooling.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: pool_stochastic
    lr: 0.002
