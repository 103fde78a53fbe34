"""Paged attention, which every GPU back end uses: one pool of token slots, and one kernel for a batch's decode step."""
