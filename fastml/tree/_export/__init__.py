"""Export of a fitted tree as text, SQL, Graphviz source or a matplotlib plot."""
