"""Reads every kind of input into the same samples.

Imports point down this list: open, finish, formats, interpret, collected, values, files, options, sample.
"""
