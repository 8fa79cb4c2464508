# Fashion-MNIST; downloaded if the directory lacks it.
data:
  class_path: data_modules.images.mnist.FashionMNIST
  init_args:
    root: data/fashion-mnist
trainer:
  max_epochs: 10
min_train_steps: 1800
