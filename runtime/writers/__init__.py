"""Outputs that are written as frames are accepted, by any number of ranks, and can be resumed.

A file's whole structure is laid out first, so every frame has its place, and no library has the
file open while it fills. docs/reference/formats.md describes what is left on the disk.
"""

from runtime.writers.contents import Contents
from runtime.writers.formats import SUFFIXES
from runtime.writers.journal import Record
from runtime.writers.labels import Labels
from runtime.writers.unfinished import Sources, Unfinished
from runtime.writers.writer import Writer

__all__ = ["SUFFIXES", "Contents", "Labels", "Record", "Sources", "Unfinished", "Writer"]
