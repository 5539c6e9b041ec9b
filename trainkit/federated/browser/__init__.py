"""Training in a volunteer's tab: a model's gradient graph in ONNX, and the runtime that runs it."""
