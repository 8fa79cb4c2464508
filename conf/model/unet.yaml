# Dhar's baseline U-Net.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: unet
    lr: 0.003
    class_weights: balanced
