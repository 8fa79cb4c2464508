# Isotropic layers and a SIFT grid that turns. Exact, and close at any angle.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: sift_invariant
    lr: 0.004
