"""Scores, evaluation under rotation, the audit and map assessment."""
