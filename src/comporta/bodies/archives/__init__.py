"""Measuring what a ZIP really holds.

`zipfile` cannot do this: it stops at an entry's declared size, does not see entries that overlap or that
the directory leaves out, inflates bzip2 and LZMA with no bound, and loads the whole directory first.
The record layouts are those of PKWARE's APPNOTE.
"""
