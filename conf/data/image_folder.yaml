# Your images, in a directory for each class. Needs --data.root.
data:
  class_path: data_modules.images.folder.ImageFolder
trainer:
  max_epochs: 10
min_train_steps: 1800
