# 5,000 real MNIST digits that ship with the package.
data:
  class_path: data_modules.images.mnist.Digits
trainer:
  max_epochs: 10
min_train_steps: 1800
