"""Token selection as custom ONNX operations. Internal: nothing here is a public interface."""
