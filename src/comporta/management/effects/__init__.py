"""The sentences of previews, with a module for each thing that operators change.

These functions hold no rule. Each is given the result that a change has worked out, and puts it into words.
Text that somebody typed goes in “curly quotes”, so that the console shows it exactly as it is.
"""
