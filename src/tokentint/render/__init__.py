"""Records become pieces of text, each with a role: by a recipe's template, or by a chat template."""
