# Kumar's SIFT-CNN as published, which is not rotation invariant.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: sift_cnn
    lr: 0.002
