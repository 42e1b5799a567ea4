"""Joins files, or the groups of a file, into one data set."""
