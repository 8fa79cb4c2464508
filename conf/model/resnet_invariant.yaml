# A pretrained timm network, averaged over four rotations. Exact at right angles.
model:
  class_path: lit_rotinv.tasks.classification.Classification
  init_args:
    name: resnet_invariant
    lr: 0.0002
    sweep_size: 100
min_train_steps: 300
