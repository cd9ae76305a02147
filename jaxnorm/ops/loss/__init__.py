"""The language-model head and its loss."""
