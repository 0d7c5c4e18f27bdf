"""Models in files: SavedModels, frozen graphs and ONNX."""
