"""Images: from a message's parts to tiles, and from tiles to visual tokens and registers."""
