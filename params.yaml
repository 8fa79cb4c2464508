# quick, laptop or paper: a file in conf/profile.
profile: quick
# Holds the data sets that docs/pipeline.md lists for the profile. quick needs none.
data_dir: data
# More than one of either trains under DDP. Several nodes need a launcher, such as srun.
devices: 1
num_nodes: 1
launcher: ""
