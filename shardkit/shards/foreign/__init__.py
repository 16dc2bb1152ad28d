"""Reads WebDataset tars that another tool wrote."""
