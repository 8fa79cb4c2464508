"""The LightningModules. Stored configurations name their class paths."""
