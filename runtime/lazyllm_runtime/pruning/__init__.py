"""Which tokens each layer computes, and which keys they attend to."""
