"""Export a vision-language model: its decoder as any other, and its encoder as one more graph."""
