"""Image sources, label sources, class tables, splits, samplers and transforms."""
