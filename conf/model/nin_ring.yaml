# NiN on all isotropic filters, with batch norm. Exact at right angles.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: nin_ring
    lr: 0.01
