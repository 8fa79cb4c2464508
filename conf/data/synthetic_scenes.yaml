# Generated scenes in DeepGlobe's layout. Scores on them say nothing about real land.
data:
  class_path: data_modules.scenes.synthetic.SyntheticScenes
  init_args:
    crop_size: 64
    epoch_steps: 50
trainer:
  max_epochs: 6
