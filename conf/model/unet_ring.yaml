# A U-Net of isotropic filters throughout. Exact at right angles.
model:
  class_path: lit_rotinv.tasks.segmentation.Segmentation
  init_args:
    name: unet_ring
    lr: 0.003
    class_weights: balanced
