# A U-Net of group convolutions. Exact at right angles.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: unet_steerable
    lr: 0.003
    class_weights: balanced
