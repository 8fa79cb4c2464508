"""CPU convolutions in two steps: a few fixed filters per channel, then a learned channel mixing."""
