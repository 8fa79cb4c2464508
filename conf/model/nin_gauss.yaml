# Dhar's NiN on Gaussian derivatives.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: nin_gauss
    lr: 0.003
    bias_lr_share: 0.05
