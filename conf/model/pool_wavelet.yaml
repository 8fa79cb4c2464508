# Kumar's baseline with Haar wavelet pooling.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: pool_wavelet
    lr: 0.002
