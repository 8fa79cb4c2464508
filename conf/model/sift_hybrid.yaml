# Kumar's max-pooling and SIFT branches side by side.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: sift_hybrid
    lr: 0.002
