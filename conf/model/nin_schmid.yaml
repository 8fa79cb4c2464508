# Dhar's NiN on the Schmid bank, as published. Exact at right angles.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: nin_schmid
    lr: 0.003
    weight_decay: 0.01
    label_smoothing: 0.0
    bias_lr_share: 0.05
