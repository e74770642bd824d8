"""Rendering by a recipe: fixed templates with fields, a column at a time."""
