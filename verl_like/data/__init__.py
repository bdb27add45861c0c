"""Rows of files and data sets, turned into tokenised prompts."""
