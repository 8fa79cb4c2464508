# Your pairs of images and masks. Needs --data.root.
data:
  class_path: data_modules.scenes.folder.MaskFolder
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 3
