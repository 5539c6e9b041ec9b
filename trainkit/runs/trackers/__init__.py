"""Copies of a run's metrics in other tools: TensorBoard, MLflow and Weights & Biases."""
