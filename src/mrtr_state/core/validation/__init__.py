"""Holding answers to the questions that were really asked."""
