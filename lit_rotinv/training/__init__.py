"""`fit`, its configuration, its callbacks, and the evaluation of stored runs."""
