"""Choose for each request how hard to prune, from its text alone. See docs/routing.md."""
