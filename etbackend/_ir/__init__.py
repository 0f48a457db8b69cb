"""Graphs, programs and modules: the questions and edits that every layer shares."""
