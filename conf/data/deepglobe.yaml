# DeepGlobe land cover, which you download yourself.
data:
  class_path: data_modules.scenes.deepglobe.DeepGlobe
  init_args:
    root: data/deepglobe
    crop_size: 64
    batch_size: 16
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 3
