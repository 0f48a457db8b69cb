"""Keeps a model's answers: a judge, the methods that mend, and the search for widths."""
