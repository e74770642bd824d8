"""Rendering by a recipe: fixed templates with fields, a column at a time.

parts      checks a recipe, and cuts its templates into literal text, fields and tokens
values     turns a column's values into a field's text or into classes
template   the renderer, which puts the two together
serving    writes the recipe as a chat template, for inference
"""
