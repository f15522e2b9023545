"""Runs a traced initialization as a few small programs, each compiled once.

It only makes `init` faster: the values are those of the traced function.
"""
