# Georeferenced imagery with polygons, points or a label raster. Needs --data.images and --data.labels.
data:
  class_path: data_modules.scenes.geo.GeoData
  init_args:
    epoch_steps: null
trainer:
  max_epochs: 15
  check_val_every_n_epoch: 3
