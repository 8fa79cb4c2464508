"""Argument parsing and printing, in one module for each command of `rotinv`."""
