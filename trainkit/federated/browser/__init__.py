"""Training in a volunteer's tab: the page, a model's gradient graph in ONNX, and the runtime that runs it."""
