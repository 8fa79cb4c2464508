"""LightningDataModules that compose the parts in `lit_rotinv.datasets`."""
