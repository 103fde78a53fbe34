"""From logits to an answer: penalties, grammars, sampling, log-probabilities and drafts."""
