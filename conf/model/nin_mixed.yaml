# Dhar's NiN with Gaussian and Schmid channels side by side.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: nin_mixed
    lr: 0.003
    bias_lr_share: 0.05
