"""The tree growth algorithms. All of them produce the same tree."""
